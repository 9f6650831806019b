"""Files that hold only a part of a model. They are joined where they say how, and otherwise marked.

- `whole` decides what a file is a part of. It sees the files around it through `neighbours`.
- `state_dicts` joins ranks' DTensors and ShardedTensors, and `offsets` their safetensors files. Both make
  tensors with `pieces`.
- `unjoined` recognizes the parts that only another tool can join.
"""
