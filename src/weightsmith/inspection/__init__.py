"""What a file holds, and how two files differ.

`inspect` and `diff` make and render the reports of those commands for checkpoints. Through `artifacts`
they hand any other file, or a folder of several graphs, to the viewer of its format.
"""
