"""`format: ncnn`."""
