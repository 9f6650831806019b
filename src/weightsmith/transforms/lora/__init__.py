"""`source.lora`: merging PEFT adapters into the weights, as peft's merge_and_unload does.

`adapter` reads an adapter, `targets` finds the base's tensors that it changes, and `merge` computes them.
"""
