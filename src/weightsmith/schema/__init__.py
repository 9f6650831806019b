"""The typed keys of recipes, settings and jobs. Nothing here imports NumPy or torch.

- `source`, `model`, `kind`, `artifact` and `settings` declare the keys, with the pieces in `base`.
- `conform` converts composed YAML to those types, and `scalars` keeps unquoted values untyped until then.
- `dims` evaluates the sizes of dimensions, and `signature` merges an artifact's inputs over its recipe's.
- `job` is the result: one artifact to build, as plain data.
"""
