"""Building a release again, and comparing the bytes."""
