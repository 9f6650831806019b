"""`source.lora`: merging adapters into the weights, so that they answer as the adapted model does.

`adapter` reads a PEFT adapter and `diffusion` a diffusion model's LoRA file, and `targets` finds the
parameters that they change. `merge` decides what becomes of each stored tensor, and `updates` computes that.
"""
