"""What an artifact can be: each format writes its files and checks them.

base.py is the interface, materials.py what a format works from, and viewer.py how its files are shown.
weights_format.py and runtime/ hold what formats for weights and for runtimes share. search_space.py is a
format's part in `weightsmith tune`, and sizes.py tells an artifact's least size beforehand. kind_loader.py
checks a file with its kind's loader, and quantized_folder.py is `quantize` for `native`. parts.py and
native_components.py serve models with components. Every other module or folder is one format, and registry.py
lists them.
"""
