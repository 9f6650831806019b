"""`kind: transformers`. It declares tasks, and asks the library about each architecture.

kind.py, files.py and tasks.py work without the library. loading.py makes the model, and signatures.py gives
each task's graphs. generation.py wraps one step of a decoder. preprocessing.py and decoder_inputs.py make the
inputs, from the user's samples or from sentences.py. internals.py has the library's private names.
"""
