// What the `llama` engine calls that llama-cpp-python does not bind. See ggml_api.h.

// ggml-backend.h
void ggml_backend_register(ggml_backend_reg_t reg);
void ggml_backend_unload(ggml_backend_reg_t reg);
size_t ggml_backend_dev_count(void);
ggml_backend_dev_t ggml_backend_dev_get(size_t index);

// llama.h
void llama_attach_threadpool(struct llama_context * ctx, ggml_threadpool_t threadpool,
    ggml_threadpool_t threadpool_batch);
