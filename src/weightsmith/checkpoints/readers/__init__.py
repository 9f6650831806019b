"""One reader for each container."""
