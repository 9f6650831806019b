"""Verifying a release: folder.py checks its files' digests, and signing.py makes and checks signatures."""
