/* What a block of queries may not see, and what dropout takes from it. Scores are [keys, STRIP]. */
#pragma once

#include "kernels/cpu/gemm/tile.h"

enum { STRIP = TILE_COLUMNS, QUERY_BLOCK = 128 };

typedef struct {
    int32_t starts[QUERY_BLOCK]; /* of each query's document; past the last query, of that one's */
    bool drops;
    MaskRate rate;
    /* The halves of each row key, the low one less the query's mask_origin(). */
    Words low[QUERY_BLOCK / LANES], high[QUERY_BLOCK / LANES];
} BlockMasks;

static inline void block_masks_fill(BlockMasks *masks, const Attention *op, int64_t sequence,
                                    int64_t head, int64_t first, int64_t count) {
    const int64_t token = sequence * op->shape.seq_len + first;
    for (int64_t i = 0; i < QUERY_BLOCK; i++)
        masks->starts[i] = (int32_t)document_start(&op->documents, token + min64(i, count - 1));
    masks->drops = op->shape.dropout > 0;
    if (!masks->drops)
        return;
    masks->rate = mask_rate(op->shape.dropout);
    for (int i = 0; i < round_up(count, STRIP); i++) {
        const int64_t query = token + min64(i, count - 1);
        const uint64_t key = mask_query_key(&op->place, query, op->shape.seq_len, head);
        masks->low[i / LANES][i % LANES] = (uint32_t)key - (uint32_t)mask_origin(&op->place, query);
        masks->high[i / LANES][i % LANES] = (uint32_t)(key >> 32);
    }
}

/* Of the key at `position`, for the block's queries from i on. */
INLINE Floats dropout_factors(const BlockMasks *masks, int64_t i, int64_t position) {
    return mask_factors(masks->rate, masks->low[i / LANES] + (uint32_t)position,
                        masks->high[i / LANES]);
}

/* Hides later keys, and those before a window. `lead` is the strip's first query less the first
 * key. */
INLINE void mask_scores(float *scores, int64_t keys, int64_t lead, int64_t window) {
    for (int64_t j = max64(lead + 1, 0); j < keys; j++)
        for (int lane = 0; lane < STRIP; lane += LANES) {
            float *at = scores + j * STRIP + lane;
            Ints hidden = lane_numbers() + lane < (int32_t)(j - lead);
            store(at, choose(hidden, splat(-INFINITY), load(at)));
        }
    for (int64_t j = 0; window && j < min64(keys, lead + STRIP - window); j++)
        for (int lane = 0; lane < STRIP; lane += LANES) {
            float *at = scores + j * STRIP + lane;
            Ints hidden = lane_numbers() + lane >= (int32_t)(j - lead + window);
            store(at, choose(hidden, splat(-INFINITY), load(at)));
        }
}

/* Of `keys` keys from `key` on, hides those before each query's document. `starts` is the strip's.
 */
INLINE void mask_documents(float *scores, int64_t key, int64_t keys, const int32_t *starts) {
    for (int64_t j = 0; j < min64(keys, starts[STRIP - 1] - key); j++)
        for (int lane = 0; lane < STRIP; lane += LANES) {
            float *at = scores + j * STRIP + lane;
            Ints start;
            memcpy(&start, starts + lane, sizeof start);
            store(at, choose(start > (int32_t)(key + j), splat(-INFINITY), load(at)));
        }
}

/* Of `keys` keys, hides all but the first `kept`. */
INLINE void mask_last_keys(float *scores, int64_t kept, int64_t keys) {
    for (int64_t at = kept * STRIP; at < keys * STRIP; at += LANES)
        store(scores + at, splat(-INFINITY));
}
