"""A forward and a backward pass as one program."""
