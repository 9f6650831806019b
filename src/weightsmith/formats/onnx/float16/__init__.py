"""`dtype: float16` for ONNX graphs.

convert.py rewrites the graph. keep_float32.py runs the graph and the model first, to find the nodes that must
stay in float32. ranges.py measures how large the values get, for that and for the check of the finished file.
"""
