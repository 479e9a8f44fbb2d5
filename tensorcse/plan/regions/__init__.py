"""Finding regions, and what running one in pieces does to memory."""
