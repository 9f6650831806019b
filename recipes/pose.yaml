# scripts/build pose
# What NPU toolchains ask for: opset 11, fixed sizes and fixed names.
default: false

source:
  path: examples/pose/pose.pth

model:
  _target_: examples.pose.PoseNet
inputs:
  image: {shape: [32, 3, 256, 192], range: [0, 1]}

artifacts:
  onnx:
    format: onnx
    opset: 11
    input_names: [preact.conv1]
    output_names: [conv_out]
