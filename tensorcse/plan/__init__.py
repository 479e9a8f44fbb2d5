"""Trading compute against the memory that live values hold."""
