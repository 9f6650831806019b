"""One reader for each container, each of which makes a `Checkpoint`.

`zip_archive` and `tar_archive` give the other readers the files inside an archive.
"""
