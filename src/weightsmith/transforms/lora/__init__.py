"""`source.lora`: merging PEFT adapters into the weights, as peft's merge_and_unload does."""
