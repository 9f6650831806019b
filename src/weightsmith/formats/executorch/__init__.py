"""`format: executorch`."""
