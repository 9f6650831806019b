"""`kind: transformers`. It declares tasks, and asks the library about each architecture.

kind.py, folder.py, files.py and tasks.py work without the library, and so does version4.py, which adapts a
runtime's files to an older one. loading.py makes the model, and signatures.py gives each task's graphs.
embedder.py, embeddings.py and sentence_files.py add what sentence-transformers does.

obstacles.py says which graphs can't be exported. generation.py wraps one step of a decoder.
inputs.py chooses the batches, from the user's samples or our own: preprocessing.py has those of
texts, media.py of pictures and sounds, decoder_inputs.py of a decoder, towers.py of models such as CLIP, and
multimodal.py of those that see or hear. internals.py has the library's private names.
"""
