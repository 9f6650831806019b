source: {path: net.ckpt}
model: {_target_: net.make}
inputs:
  image: {shape: [batch, 1, 4, 4], range: [0, 1]}
outputs: [logits]
artifacts:
  half: {format: torch, dtype: float16, envelope: {weights: model, copy: [epoch]}}
  safe: {format: safetensors}
  sparse: {format: sparse, prune: {sparsity: 0.5}, check: {tolerance: 0.9}}
  m2m: {format: m2m}
  bins: {format: bins}
  tkdnn: {format: tkdnn}
  onnx: {format: onnx}
  int8: {format: onnx, from: onnx, quantize: static, check: {tolerance: 0.1}}
  copy: {format: command, from: safe, file: copy.safetensors, run: [cp, '{input}', '{output}']}
  arrays: {format: npz, compress: true}
