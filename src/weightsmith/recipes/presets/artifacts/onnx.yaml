onnx: {format: onnx}
