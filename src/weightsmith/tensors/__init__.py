"""Lazy tensors and the ordered sets of them that a model's weights are."""
