"""The ways to quantize a graph. ../quantize.py chooses among them."""
