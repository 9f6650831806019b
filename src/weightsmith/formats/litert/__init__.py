"""`format: litert`.

format.py holds the format and its viewer. tools.py converts and runs the files in LiteRT's own Python.
"""
