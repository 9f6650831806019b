"""`kind: transformers`. It declares tasks, and asks the library about each architecture.

kind.py, files.py and tasks.py work without the library. loading.py makes the model, and signatures.py gives
each task's graphs. obstacles.py says which of them can't be exported. generation.py wraps one step of a
decoder. inputs.py chooses the batches, from the user's samples or our own: preprocessing.py has those of
texts, media.py of pictures and sounds, decoder_inputs.py of a decoder, towers.py of models such as CLIP, and
multimodal.py of those that see or hear. internals.py has the library's private names.
"""
