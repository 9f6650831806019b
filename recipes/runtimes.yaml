# doit runtimes
# The pretrained ResNet-18 in seven runtimes. `weightsmith formats` shows which toolchains are missing.
defaults:
  - artifacts: [onnx, pt2, torchscript, openvino, executorch, ncnn, litert]
  - _self_

default: false

source:
  path: hf://timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors
  sha256: 80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612

model:
  _target_: examples.resnet.ResNet
  depth: 18
inputs:
  image: {shape: [batch, 3, 224, 224]}
outputs: [logits]
