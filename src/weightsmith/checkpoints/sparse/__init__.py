"""Our sparse container. See docs/formats/sparse.md.

`layout` defines the header and each encoding's parts. `encode` makes those parts, and `decode` reads them.
"""
