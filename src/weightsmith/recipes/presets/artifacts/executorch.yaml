executorch: {format: executorch}
