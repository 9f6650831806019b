"""What all runtimes share. A runtime itself only exports a graph and loads the file.

- format.py: the base classes `GraphFormat` and `RuntimeFormat`.
- export.py: the steps before and after a format's `export`.
- capture.py: a graph as a TorchScript module or a torch.export program.
- export_internals.py: the private names of torch.export that capture.py needs.
- kind_files.py: the name and the metadata by which a kind's library opens a runtime's artifact.
- cast.py: a copy of a graph in another dtype.
- failures.py: wording an export's failure, with the module that causes it.
- runner.py: running a loaded file for the checks.
- files.py: naming and reading runtimes' files without their toolchains.
"""
