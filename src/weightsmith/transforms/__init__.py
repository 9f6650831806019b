"""Functions from Weights to Weights. They are lazy: a tensor's values are computed while it streams.

- `source` loads a recipe's source, through `rename`, `scales`, `ties`, `conversion`, `average`, `lora/`,
  `fold` and `masks`. `scale_layouts` says which elements share a scale.
- `select`, `prune` and `cast` then apply each artifact's own keys.
- `cast_kernels` and `arithmetic` hold the numerics that these share.
"""
