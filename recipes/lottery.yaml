# scripts/build lottery
default: false

source:
  path: examples/lottery/ticket.pt
  mask: {path: examples/lottery/mask.pt}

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
  sparse-half:
    format: sparse
    dtype: float16
    check:
      metric: {_target_: examples.digits.accuracy, max_drop: 0.005}
  m2m:
    format: m2m
    except: ['module_list.5.*']
    check:
      metric: {_target_: examples.digits.accuracy, max_drop: 0}
