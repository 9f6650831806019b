stripped: {format: torch}
