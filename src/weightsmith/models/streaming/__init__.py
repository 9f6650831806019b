"""Running a model that is larger than memory. Its large tensors are read from disk each time they are used.

expressions.py  How a tensor's values follow from stored ones, and computing them whole or in blocks.
tensor.py       A torch tensor that has an expression in place of values, and making a model of such tensors.
passes.py       Using a weight for one call, or for many calls of the model that go through it together.
loaders.py      Making the loaders of torch and safetensors give such tensors to a model's library.
"""
