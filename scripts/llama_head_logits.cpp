// For record_head_logits.py: the logits of llama.cpp's MTP head, in the order of `preheat logits --mtp -ub BATCH`.
// Usage: llama_head_logits MODEL.gguf BATCH < int32 ids > float32 [tokens, vocabulary]
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

constexpr size_t MAX_TOKENS = 512;

static llama_context *open_context(llama_model *model, llama_context *target) {
    llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = running.n_ubatch = MAX_TOKENS;
    running.n_threads = running.n_threads_batch = 1;
    running.type_k = running.type_v = GGML_TYPE_F32;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (target) running.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    running.ctx_other = target;
    llama_context *context = llama_init_from_model(model, running);
    if (!context) exit(1);
    llama_set_embeddings_nextn(context, true, target != nullptr);
    return context;
}

// Feeds one token, for the head with the hidden state before it, and returns the hidden state after it.
static std::vector<float> feed(llama_context *context, llama_token token, llama_pos position, const float *before) {
    const size_t width = llama_model_n_embd_out(llama_get_model(context));
    const llama_pos positions[] = {position, position, position, 0};
    llama_batch_ext *batch = llama_batch_ext_init(context);
    llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, 0, positions);
    llama_batch_ext_set_output_logits(batch, 0, true);
    // Older versions refuse a state, and take it as the token's embedding.
    const llama_embd state = {before, 1, width};
    if (before && !llama_batch_ext_set_embd_state(batch, 0, state) && !llama_batch_ext_set_embd_token(batch, 0, state)) {
        exit(1);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) exit(1);
    llama_batch_ext_free(batch);
    const float *after = llama_get_embeddings_nextn_ith(context, 0);
    return {after, after + width};
}

int main(int argc, char **argv) {
    llama_token tokens[MAX_TOKENS];
    const size_t count = fread(tokens, sizeof tokens[0], MAX_TOKENS, stdin);
    if (argc != 3 || atoi(argv[2]) < 1) return 2;
    const size_t batch = atoi(argv[2]);

    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    loading.load_mtp = true;
    llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    llama_context *target = open_context(model, nullptr), *head = open_context(model, target);
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    std::vector<float> hidden(llama_model_n_embd_out(model));
    for (size_t start = 0; start < count; start += batch) {
        const size_t end = std::min(count, start + batch);
        // A draft goes on from the head's own states. Then the model's replace them in the head's cache.
        std::vector<float> own = hidden;
        for (size_t at = start; at < end; at++) {
            own = feed(head, tokens[at], at, own.data());
            if (fwrite(llama_get_logits_ith(head, 0), sizeof(float), vocabulary, stdout) != vocabulary) return 1;
        }
        if (!llama_memory_seq_rm(llama_get_memory(head), 0, start, -1)) return 1;
        for (size_t at = start; at < end; at++) {
            feed(head, tokens[at], at, hidden.data());
            hidden = feed(target, tokens[at], at, nullptr);
        }
    }
}
