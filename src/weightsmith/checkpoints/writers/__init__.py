"""One writer for each container, with bytes that depend only on content.

`torch` writes through `zip_archive`, and all of them write through `file`.
"""
