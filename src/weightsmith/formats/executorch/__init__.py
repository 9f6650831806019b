"""`format: executorch`.

format.py holds the format and its viewer. tools.py converts and runs the files in ExecuTorch's own Python.
"""
