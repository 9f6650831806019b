"""`format: openvino`."""
