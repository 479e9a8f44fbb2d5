"""Running and measuring models, and every use of a private API of a runtime."""
