"""`format: gguf`: a language model and its tokenizer in one file, for llama.cpp."""
