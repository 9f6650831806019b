# scripts/build streaming
# An LSTM that is called again and again, each time with the state that it returned before.
defaults:
  - artifacts: [onnx, pt2, torchscript]
  - _self_
default: false

source:
  path: examples/streaming/detector.pt

model: {_target_: examples.streaming.Detector}
inputs:
  frames:
    shape: [batch, time, 8]
    data: {_target_: examples.streaming.samples}
  state:
    tuple:
      - {shape: [1, batch, 16], fill: 0}
      - {shape: [1, batch, 16], fill: 0}
dims: {batch: 1, time: 8}
outputs:
  probability: {at: 0}
  h: {at: 1/0, feeds: state.0}
  c: {at: 1/1, feeds: state.1}
