"""Training policies. Nothing that optimizes a model imports this."""
