"""A cluster of four nodes in two regions, on this machine, holding the world's cities."""
