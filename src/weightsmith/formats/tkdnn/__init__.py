"""Layer files and activation dumps for the tkDNN inference engine.

- format.py: the format.
- Writing: trace.py records one run of the model, layers.py finds tkDNN's layers in it, and network.py names
  the values and lays out the files. index.py and arguments.py define index.json.
- Checking: replay.py runs the network from its files, and check.py compares that with the trace.
- Viewing: viewer.py shows an artifact, and dumps.py compares its activations with an engine's.
"""
