# scripts/build lottery-embedded
default: false

source:
  path: examples/lottery/embedded.pt
  mask: {key: mask}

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
