"""`dtype: float16` for ONNX graphs.

convert.py rewrites the graph. keep_float32.py runs the graph and the model first, to find the nodes that must
stay in float32. For that, ranges.py measures how large the values get, and underflow.py finds the small
numbers that matter.
"""
