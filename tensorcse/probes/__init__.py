"""Small random programs, and their measured times in each runtime: the data of a cost model."""
