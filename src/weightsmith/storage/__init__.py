"""Files on disk and elsewhere.

atomic, ownership    Writing files whole, and the rule for which ones we may delete or replace.
stamps, digests      Telling whether a file has changed. pins.py does so for `source.sha256`.
paths, flat_names    Paths as records write them, and tensors' names as file names.
store, remote/       Stores for the cache, copying a file, and downloads.
sharing              A second name for a large file, which takes no space.
urls, secrets        Keeping passwords and tokens out of what is shown or written.
locks, libraries     A lock between processes, and the versions of installed libraries.
"""
