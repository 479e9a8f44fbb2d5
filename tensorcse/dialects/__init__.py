"""What the operators of each framework mean."""
