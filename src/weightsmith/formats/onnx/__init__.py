"""`format: onnx`. format.py is the entry, and write.py has the order of the steps.

Planning     format, options, validation, search
Exporting    export, exporters, exporter_internals, signature, cleanup
Translating  translations, random_decompositions, spectrograms, complex_ops, plain_weights
Passes       simplify, float16/, quantization/, transposed_products, initializers
Checking     read_back, runtime, random_ops, divergence
Other uses   viewer and inspection for `inspect` and `diff`; sensitivity for `tune`
Shared       files, data_names and protobuf_stream for the disk; graph, editing, layers and tied_weights for
             onnx-ir; failures for the messages of other tools

Planning imports nothing heavy, and `inspect` doesn't import torch.
"""
