pt2: {format: pt2}
