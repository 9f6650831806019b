sparse: {format: sparse}
