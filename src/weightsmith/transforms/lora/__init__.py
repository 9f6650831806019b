"""`source.lora`: merging PEFT adapters into the weights, so that they answer as the adapted model does.

`adapter` reads an adapter, and `targets` finds the parameters that it changes. `merge` decides what becomes
of each stored tensor, and `updates` computes that.
"""
