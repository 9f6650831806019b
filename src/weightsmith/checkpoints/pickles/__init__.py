"""Reading pickles without running them.

`unpickle` is the pickle machine. `torch_objects`, `torch_sparse` and `numpy_objects` stand in for the
functions with which torch and NumPy rebuild their tensors and arrays.
"""
