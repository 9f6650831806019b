"""`format: litert`."""
