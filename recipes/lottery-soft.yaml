# scripts/build lottery-soft
default: false

source:
  path: examples/lottery/soft.pt
  mask: {soft: mask_weight, initial_value: -0.1}

model:
  _target_: examples.lottery.Darknet
inputs:
  image: {shape: [batch, 1, 8, 8], data: examples/digits/heldout.npz}
dims: {batch: 8}
outputs: [logits]

artifacts:
  sparse:
    format: sparse
    check:
      metric: {_target_: examples.digits.accuracy, max_drop: 0}
