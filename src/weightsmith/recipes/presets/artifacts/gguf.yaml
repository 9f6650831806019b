gguf: {format: gguf}
