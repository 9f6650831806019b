"""Opening and downloading the checkpoints that recipes name.

opening.py gives a recipe's source as local files and lazy weights. downloads.py decides when a URL is
fetched, and layouts.py which of its files. kind_files.py finds what a kind reads beside the weights.
"""
