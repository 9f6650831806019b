"""One writer for each container, with bytes that depend only on content."""
