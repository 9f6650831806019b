"""`kind: diffusers`: a pipeline, whose components are made, run and saved by their own libraries.

files.py has the files beside the weights, and loading.py and single_file.py make the components. pipeline.py
runs them together, and graphs.py gives their graphs. The modules named after LoRA serve `source.lora`.
"""
