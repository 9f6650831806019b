"""`format: openvino`.

format.py holds the format and its viewer. tools.py converts and runs the files in OpenVINO's own Python.
"""
