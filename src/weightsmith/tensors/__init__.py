"""Lazy tensors, and the ordered sets of them that make up a model's weights.

`tensor`, `dtypes` and `weights` define them. `batches` reads many at once, and `elements` works on their
chunks. `digests`, `statistics` and `differences` hash, summarize and compare them.
"""
