"""What a file holds, and how two files differ.

`inspect` and `diff` make and render the reports of those commands for checkpoints. They hand any other file
to the viewer of its format, and `artifacts` does so for a folder of several graphs. `folders` chooses the
side files of two model folders, `files` compares any two sets of files, and `values` compares JSON and text.
"""
