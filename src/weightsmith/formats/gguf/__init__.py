"""`format: gguf`: a language model and its tokenizer in one file, for llama.cpp.

- format.py and viewer.py: the format and its viewer. files.py opens a file for both.
- Converting: architecture.py and rope.py give the hyperparameters, tokenizer.py the vocabulary, tensors.py
  the tensors, and writer.py the bytes. added_tokens.py knows how llama.cpp finds added tokens in a text.
- Checking: check.py compares a file with its source, on the texts of prompts.py, by running it with
  inference.py. token_check.py compares the token ids, and experts.py has what a mixture of experts
  needs besides.
- llama_cpp.py finds and calls llama.cpp's programs.
"""
