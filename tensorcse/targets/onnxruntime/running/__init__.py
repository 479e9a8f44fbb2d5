"""Running and measuring models, in a child process."""
