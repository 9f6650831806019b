  int8: {format: onnx, from: onnx, quantize: dynamic, check: {cosine: 0.98}}
