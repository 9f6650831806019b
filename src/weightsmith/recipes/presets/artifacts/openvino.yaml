openvino: {format: openvino}
