litert: {format: litert}
