"""From a framework to the IR."""
