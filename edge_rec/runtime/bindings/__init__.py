"""The ggml and llama.cpp libraries that llama-cpp-python installs."""
