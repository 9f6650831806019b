bins: {format: bins}
