# scripts/build minilm
# Needs sentence-transformers, and downloads all-MiniLM-L6-v2 (91 MB) once.
default: false
source:
  path: hf://sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41
kind: transformers
artifacts:
  onnx: {format: onnx}
  half: {format: onnx, from: onnx, dtype: float16}
  int8: {format: onnx, from: onnx, quantize: dynamic, check: {cosine: 0.98}}
