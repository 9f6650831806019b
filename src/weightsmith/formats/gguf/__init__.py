"""`format: gguf`: a language model and its tokenizer in one file, for llama.cpp.

- format.py and viewer.py: the format and its viewer. files.py opens a file for both.
- Converting: architecture.py gives the hyperparameters, tokenizer.py the vocabulary, and writer.py the
  tensors and the bytes.
- Checking: check.py compares a file with its source, on the texts of prompts.py, by running it with
  inference.py.
- llama_cpp.py finds and calls llama.cpp's programs.
"""
