"""Checksums and signatures, and holding a release to them."""
