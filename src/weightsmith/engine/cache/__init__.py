"""Earlier results, by content."""
