"""`format: torchscript`.

- format.py: the format and its viewer.
- export.py: scripting a graph, and saving a module in reproducible bytes without its unused weights.
- jit_internals.py: the private names of torch.jit that export.py needs.
"""
