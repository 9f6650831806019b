"""`kind: ultralytics`, which calls Ultralytics as the user's own library.

description.py and transforms.py read a checkpoint as plain data, without the library. library.py builds and
runs the model with it, and images.py makes its inputs. kind.py has the kind itself.
"""
