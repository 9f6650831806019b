safetensors: {format: safetensors}
