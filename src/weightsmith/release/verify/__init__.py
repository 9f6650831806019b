"""Checksums and signatures, and verifying a release against them."""
