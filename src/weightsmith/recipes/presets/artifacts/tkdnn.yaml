tkdnn: {format: tkdnn}
