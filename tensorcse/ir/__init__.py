"""The intermediate representation, which knows no framework."""
