"""`format: pt2`."""
