"""Finding the weights among a checkpoint's entries."""
