# scripts/build digits
defaults:
  - artifacts: [stripped, half, sparse, onnx, bins, tkdnn]
  - _self_

source:
  path: examples/digits/last.ckpt

model:
  _target_: examples.digits.DigitsNet
  width: 16
inputs:
  image: {shape: [batch, 1, 8, 8], data: examples/digits/heldout.npz}
dims: {batch: 8}
outputs: [logits]

artifacts:
  sparse:
    prune: {sparsity: 0.6}
    check:
      metric: {_target_: examples.digits.accuracy, max_drop: 0.02}
  int8:
    format: onnx
    from: onnx
    quantize: static
    check:
      metric: {_target_: examples.digits.accuracy, max_drop: 0.01}
