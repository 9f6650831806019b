"""Manifests, and moving checked files into the artifacts folder."""
