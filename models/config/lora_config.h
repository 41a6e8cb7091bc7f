/* A LoRA adapter, as PEFT defines it: y = W·x + scale · B·A·dropout(x) on some of the blocks'
 * linear layers, and rows of its own for some tokens. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "shard/parallel/tensor_table.h"

enum { LORA_MAX_RANK = 4096, LORA_MAX_LAYERS = 4096, LORA_MAX_TOKEN_RANGES = 64 };
#define LORA_MAX_ALPHA 1e6
#define LORA_MAX_DROPOUT 0.999

typedef struct {
    int32_t first, count;
} TokenRange;

typedef struct {
    int64_t rank;
    double alpha;
} LoraSize;

/* Zeroed, it is no adapter. */
typedef struct {
    int64_t rank;
    double alpha, dropout;
    bool rslora;
    /* For each unit below the head, a bit for each BlockTensor that is adapted. A fused QKV has the
     * query's. */
    uint64_t targets[1 + LORA_MAX_LAYERS];
    /* Each routed expert has a pair of its own. These are its size for down and for gate and up,
     * which share one; or zeros for the adapter's. */
    LoraSize stacks[2];

    /* The tokens whose rows replace the embedding's, those of a head that is not tied, or both. */
    TokenRange tokens[LORA_MAX_TOKEN_RANGES];
    int token_ranges;
    bool embedding_rows, head_rows;
} LoraConfig;

/* Of a matrix that is_block_matrix(). */
static inline bool lora_adapts(const LoraConfig *lora, const Tensor *matrix) {
    return lora->targets[matrix->unit] >> matrix->role & 1;
}

static inline LoraSize lora_size(const LoraConfig *lora, const Tensor *matrix) {
    LoraSize own = lora->stacks[matrix->in_hf.gated];
    return matrix->stack && own.rank ? own : (LoraSize){lora->rank, lora->alpha};
}

static inline double lora_scale(const LoraConfig *lora, const Tensor *matrix) {
    LoraSize size = lora_size(lora, matrix);
    return size.alpha / (lora->rslora ? sqrt((double)size.rank) : (double)size.rank);
}

static inline int64_t lora_token_count(const LoraConfig *lora) {
    int64_t count = 0;
    for (int i = 0; i < lora->token_ranges; i++)
        count += lora->tokens[i].count;
    return count;
}
