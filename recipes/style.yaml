# scripts/build style
# insightface's INSwapper takes two inputs by position, and reads `emap` as the last initializer.
default: false

source:
  path: examples/style/style.pth

model:
  _target_: examples.style.StyleNet
inputs:
  target: {shape: [batch, 3, height, width], range: [0, 1]}
  source: {shape: [batch, 512]}
dims: {batch: 1, height: [128, 96], width: [128, 192]}
outputs:
  output: {shape: [batch, 3, height, width]}

artifacts:
  static:
    format: onnx
    dynamic: false
    initializers: {emap: examples/style/emap.npz}
  static-half: {format: onnx, from: static, dtype: float16}
  dynamic:
    format: onnx
    initializers: {emap: examples/style/emap.npz}
  dynamic-half: {format: onnx, from: dynamic, dtype: float16}
