// For record_logits.py and record_options.py: llama.cpp's logits after each token. They are computed in float32 as far
// as it allows, unless flags say otherwise. It takes llama.cpp's flags for RoPE and for the KV cache.
// Usage: llama_logits MODEL.gguf [FLAG VALUE]... < int32 ids > float32 [tokens, vocabulary]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 512, MAX_OVERRIDES = 8 };

static enum ggml_type cache_type(const char *name) {
    return !strcmp(name, "q4_0")   ? GGML_TYPE_Q4_0
           : !strcmp(name, "q8_0") ? GGML_TYPE_Q8_0
           : !strcmp(name, "bf16") ? GGML_TYPE_BF16
                                   : GGML_TYPE_F16;
}

static enum llama_rope_scaling_type scaling_type(const char *name) {
    return !strcmp(name, "yarn")     ? LLAMA_ROPE_SCALING_TYPE_YARN
           : !strcmp(name, "linear") ? LLAMA_ROPE_SCALING_TYPE_LINEAR
                                     : LLAMA_ROPE_SCALING_TYPE_NONE;
}

int main(int argc, char **argv) {
    llama_token tokens[MAX_TOKENS];
    size_t count = fread(tokens, sizeof tokens[0], MAX_TOKENS, stdin);
    if (argc % 2 != 0 || count == 0) return 2;

    static struct llama_model_kv_override overrides[MAX_OVERRIDES + 1], *next = overrides;
    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    loading.kv_overrides = overrides;
    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = running.n_ubatch = MAX_TOKENS;
    running.n_threads = running.n_threads_batch = 1;
    running.type_k = running.type_v = GGML_TYPE_F32;
    for (int i = 2; i < argc; i += 2) {
        const char *flag = argv[i], *value = argv[i + 1];
        if (!strcmp(flag, "-ctk")) running.type_k = cache_type(value);
        else if (!strcmp(flag, "-ctv")) running.type_v = cache_type(value);
        else if (!strcmp(flag, "--rope-scaling")) running.rope_scaling_type = scaling_type(value);
        else if (!strcmp(flag, "--rope-scale")) running.rope_freq_scale = 1 / atof(value);
        else if (!strcmp(flag, "--rope-freq-scale")) running.rope_freq_scale = atof(value);
        else if (!strcmp(flag, "--rope-freq-base")) running.rope_freq_base = atof(value);
        else if (!strcmp(flag, "--yarn-orig-ctx")) running.yarn_orig_ctx = atoi(value);
        else if (!strcmp(flag, "--yarn-ext-factor")) running.yarn_ext_factor = atof(value);
        else if (!strcmp(flag, "--yarn-attn-factor")) running.yarn_attn_factor = atof(value);
        else if (!strcmp(flag, "--yarn-beta-fast")) running.yarn_beta_fast = atof(value);
        else if (!strcmp(flag, "--yarn-beta-slow")) running.yarn_beta_slow = atof(value);
        else if (!strcmp(flag, "--override-kv") && next < overrides + MAX_OVERRIDES &&
                 sscanf(value, "%127[^=]=int:%ld", next->key, &next->val_i64) == 2)
            next++->tag = LLAMA_KV_OVERRIDE_TYPE_INT;
        else return 2;
    }
    // Only flash attention reads quantized values.
    const bool is_quantized = running.type_v == GGML_TYPE_Q4_0 || running.type_v == GGML_TYPE_Q8_0;
    running.flash_attn_type = is_quantized ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;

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
