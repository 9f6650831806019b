# scripts/build resnet18
# Downloads timm's pretrained ResNet-18 (47 MB) once.
defaults:
  - artifacts: [stripped, half, sparse, onnx, bins, tkdnn]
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

artifacts:
  sparse:
    prune: {sparsity: 0.3}
    # Pruned without retraining, so the logits move: by 7 to 10% here, and up to 21% at half the weights.
    check: {tolerance: 0.12}
