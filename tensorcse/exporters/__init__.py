"""From the IR back to a framework."""
