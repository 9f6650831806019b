"""`format: ncnn`.

format.py holds the format and its viewer. tools.py converts and runs the files in ncnn's own Python.
sizes.py tries a conversion at other sizes than it was made with.
"""
