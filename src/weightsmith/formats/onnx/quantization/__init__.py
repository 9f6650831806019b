"""The key `quantize`. quantize.py is the entry, and chooses among dynamic.py, int4.py and static.py.

The first two are our own, and share weights.py. The third is onnxruntime's, with ranges from calibration.py.
"""
