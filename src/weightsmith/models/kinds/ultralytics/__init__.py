"""`kind: ultralytics`, which calls Ultralytics as the user's own library.

description.py reads the model's description from a checkpoint, without the library. library.py builds and
runs the model with it. kind.py has the kind itself.
"""
