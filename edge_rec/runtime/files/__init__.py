"""Reading a GGUF file: its header, its tokenizer, and its prompt and catalogue."""
