torchscript: {format: torchscript}
