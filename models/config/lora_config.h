/* A LoRA adapter, as PEFT defines it: y = W·x + scale · B·A·dropout(x) on some of the blocks'
 * linear layers, and rows of its own for some tokens. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum { LORA_MAX_RANK = 4096, LORA_MAX_LAYERS = 4096, LORA_MAX_TOKEN_RANGES = 64 };
#define LORA_MAX_ALPHA 1e6
#define LORA_MAX_DROPOUT 0.999

typedef struct {
    int32_t first, count;
} TokenRange;

/* Zeroed, it is no adapter. */
typedef struct {
    int64_t rank;
    double alpha, dropout;
    bool rslora;
    /* For each layer, a bit for each BlockTensor that is adapted. A fused QKV has the query's. */
    uint64_t targets[LORA_MAX_LAYERS];

    /* The tokens whose rows replace the embedding's, those of a head that is not tied, or both. */
    TokenRange tokens[LORA_MAX_TOKEN_RANGES];
    int token_ranges;
    bool embedding_rows, head_rows;
} LoraConfig;

static inline double lora_scale(const LoraConfig *lora) {
    return lora->alpha / (lora->rslora ? sqrt((double)lora->rank) : (double)lora->rank);
}

static inline int64_t lora_token_count(const LoraConfig *lora) {
    int64_t count = 0;
    for (int i = 0; i < lora->token_ranges; i++)
        count += lora->tokens[i].count;
    return count;
}
