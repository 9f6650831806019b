"""The layout of sparse YOLO: convolutions as sparse matrices.

format.py is the format, and layout.py converts a state dict to the file's tensors and back. check.py tests
each matrix without torch, and run.py runs the whole model with the matrices.
"""
