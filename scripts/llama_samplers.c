// For record_samplers.py: the probabilities that llama.cpp's samplers leave after a text.
// Usage: llama_samplers VOCABULARY.gguf TEXT BREAKERS SAMPLER... < float32 logits > float32 probabilities
// BREAKERS has texts between vertical bars. A SAMPLER is its letter and its numbers, as in k40 or x1,0.1.
#include <stdio.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 4096, MAX_BREAKERS = 16 };

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.vocab_only = true;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    static float values[MAX_TOKENS];
    const int size = fread(values, sizeof values[0], MAX_TOKENS, stdin);

    const char *breakers[MAX_BREAKERS];
    size_t count = 0;
    for (char *text = strtok(argv[3], "|"); text && count < MAX_BREAKERS; text = strtok(NULL, "|"))
        breakers[count++] = text;
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    for (int i = 4; i < argc; i++) {
        float a = 0, b = 0, c = 0, d = 0;
        sscanf(argv[i] + 1, "%f,%f,%f,%f", &a, &b, &c, &d);
        struct llama_sampler *sampler;
        switch (argv[i][0]) {
        case 'e': sampler = llama_sampler_init_penalties(size, a, b, c, d); break;
        case 'd': sampler = llama_sampler_init_dry(vocabulary, a, b, c, d, breakers, count); break;
        case 's': sampler = llama_sampler_init_top_n_sigma(a); break;
        case 'k': sampler = llama_sampler_init_top_k(a); break;
        case 'y': sampler = llama_sampler_init_typical(a, 0); break;
        case 'p': sampler = llama_sampler_init_top_p(a, 0); break;
        case 'm': sampler = llama_sampler_init_min_p(a, 0); break;
        case 'x': sampler = llama_sampler_init_xtc(a, b, 0, 0); break;
        case 't': sampler = llama_sampler_init_temp(a); break;
        default: return 2;
        }
        llama_sampler_chain_add(chain, sampler);
    }
    llama_sampler_chain_add(chain, llama_sampler_init_dist(0));

    static llama_token tokens[MAX_TOKENS];
    const int length = llama_tokenize(vocabulary, argv[2], strlen(argv[2]), tokens, MAX_TOKENS, false, false);
    for (int i = 0; i < length; i++) llama_sampler_accept(chain, tokens[i]);
    static llama_token_data candidates[MAX_TOKENS];
    for (int token = 0; token < size; token++) candidates[token] = (llama_token_data){token, values[token], 0};
    llama_token_data_array left = {candidates, size, -1, false};
    llama_sampler_apply(chain, &left);
    memset(values, 0, sizeof values);
    for (size_t i = 0; i < left.size; i++) values[left.data[i].id] = left.data[i].p;
    return fwrite(values, sizeof values[0], size, stdout) != (size_t)size;
}
