// The little of llama.cpp that llama_cpp.py needs. It is compiled against the user's own llama.h, because the
// layout of that header's structs changes from build to build.

#include <ggml-backend.h>
#include <llama.h>
#include <stdio.h>
#include <string.h>

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static const struct llama_vocab *vocab_of(struct llama_context *context) {
    return llama_model_get_vocab(llama_get_model(context));
}

// Returns NULL if the model cannot be loaded.
struct llama_context *gate_open(const char *path, const char *backends, int sequences, int length,
                                int f32_cache, int gpu_layers, int threads) {
    llama_log_set(log_errors, NULL);
    if (ggml_backend_reg_count() == 0) ggml_backend_load_all_from_path(backends);
    llama_backend_init();

    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = gpu_layers;
    struct llama_model *model = llama_model_load_from_file(path, loading);
    if (!model) return NULL;

    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = sequences * length;
    options.n_seq_max = sequences;
    // Larger passes may go to BLAS, which does not round as generating does.
    options.n_ubatch = sequences;
    options.n_threads = options.n_threads_batch = threads;
    options.type_k = options.type_v = f32_cache ? GGML_TYPE_F32 : GGML_TYPE_F16;
    // Flash attention works in f16, whatever the cache holds.
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) llama_model_free(model);
    return context;
}

void gate_close(struct llama_context *context) {
    struct llama_model *model = (struct llama_model *)llama_get_model(context);
    llama_free(context);
    llama_model_free(model);
}

const char *gate_commit(void) { return ggml_commit(); }

int gate_vocab_size(struct llama_context *context) { return llama_vocab_n_tokens(vocab_of(context)); }

// Adds BOS if the model expects it, and returns the number of tokens.
int gate_tokenize(struct llama_context *context, const char *text, llama_token *tokens, int room) {
    return llama_tokenize(vocab_of(context), text, (int)strlen(text), tokens, room, true, false);
}

void gate_clear(struct llama_context *context) { llama_memory_clear(llama_get_memory(context), true); }

// Feeds sequence i the token tokens[i] at `position`, and writes the logits after each. Returns 0 on success.
int gate_step(struct llama_context *context, const llama_token *tokens, int count, int position,
              float *logits) {
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = position;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = i;
        batch.logits[i] = true;
    }
    int status = llama_decode(context, batch);
    size_t size = gate_vocab_size(context);
    for (int i = 0; status == 0 && i < count; i++) {
        memcpy(logits + i * size, llama_get_logits_ith(context, i), size * sizeof(float));
    }
    llama_batch_free(batch);
    return status;
}
