"""Finding the weights among a checkpoint's entries, for `checkpoints.find`.

`roles` guesses what an entry is for, `state_dicts` flattens one, and `candidates` ranks the places that may
hold the weights. `quantized` pairs weights with their scales. `pitfalls` reports what is easily missed.
"""
