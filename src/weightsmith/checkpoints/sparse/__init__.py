"""Our sparse container. See docs/formats/sparse.md."""
