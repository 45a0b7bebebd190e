// For record_logits.py: llama.cpp's logits after each token, computed in float32 as far as it allows.
// Usage: llama_logits MODEL.gguf < int32 ids > float32 [tokens, vocabulary]
#include <stdio.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 512 };

int main(int argc, char **argv) {
    llama_token tokens[MAX_TOKENS];
    size_t count = fread(tokens, sizeof tokens[0], MAX_TOKENS, stdin);
    if (argc != 2 || count == 0) return 2;

    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = running.n_ubatch = MAX_TOKENS;
    running.n_threads = running.n_threads_batch = 1;
    running.type_k = running.type_v = GGML_TYPE_F32;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;

    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    // Without flash attention, llama.cpp leaves out MiniMax-M3's indexer and attends to every position.
    char architecture[64] = "";
    llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
    if (strcmp(architecture, "minimax-m3") == 0) running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    struct llama_context *context = llama_init_from_model(model, running);
    if (!context) return 1;
    int8_t wanted[MAX_TOKENS];
    memset(wanted, 1, sizeof wanted);
    struct llama_batch batch = llama_batch_get_one(tokens, count);
    batch.logits = wanted;
    if (llama_decode(context, batch) != 0) return 1;
    size_t values = count * llama_vocab_n_tokens(llama_model_get_vocab(model));
    return fwrite(llama_get_logits(context), sizeof(float), values, stdout) != values;
}
