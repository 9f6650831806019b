"""`format: torchscript`."""
