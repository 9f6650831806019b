source: {path: bert}
kind: transformers
artifacts:
  half: {format: native, dtype: float16}
  onnx: {format: onnx}
