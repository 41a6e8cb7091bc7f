/* What the forward and backward passes of tiled attention share.
 *
 * A block of queries meets a block of keys at a time, so the score matrix never exists. Scores are
 * held transposed, one query a lane, which makes every softmax step an operation on whole vectors.
 * The queries of a block are cut into strips as wide as a register tile, and a strip stops at its
 * last visible key, so almost nothing above the diagonal is computed; it starts at its first
 * query's document likewise. Without the causal mask, blocks are cut at the documents' ends
 * instead, so a document costs the same wherever it lies. Exponents are in base 2.
 */
#pragma once

#include "kernels/cpu/gemm/attention_products.h"
#include "kernels/cpu/gemm/pack.h"

/* One head of one sequence in q, k, v, out or their gradients, up to position `end`. */
INLINE View head_in(const AttentionShape *shape, const void *data, int64_t width, int64_t size,
                    int64_t sequence, int64_t head, int64_t end) {
    int64_t first = sequence * shape->seq_len * width + head * size;
    return (View){shape->dtype, dtype_at(shape->dtype, data, first), width, end, size, false};
}

/* Positions that are cut into blocks from the first on: a document without the causal mask, and the
 * whole sequence with it. */
typedef struct {
    int64_t first, end;
} Span;

INLINE Span span_around(const Attention *op, int64_t sequence, int64_t position) {
    if (op->shape.mask == ATTENTION_CAUSAL)
        return (Span){0, op->shape.seq_len};
    return (Span){attention_first_seen(op, sequence, position),
                  attention_keys_end(op, sequence, position)};
}

/* The queries of one head from `first` on, and what they read. */
typedef struct {
    const Attention *op;
    int64_t sequence, head, first, count, size, value_size;
    View queries, out, keys, values; /* the keys and values from position 0 to the last seen */
    float *log_sum_exp;
    float scale; /* from q·k to its exponent */
    float cap;   /* on q·k, or 0 */
    BlockMasks masks;
} QueryBlock;

INLINE View block_rows(const QueryBlock *block, const void *data, int64_t width, int64_t size) {
    return view_from(head_in(&block->op->shape, data, width, size, block->sequence, block->head,
                             block->first + block->count),
                     block->first, 0);
}

static inline void query_block_open(QueryBlock *block, const Attention *op, int64_t sequence,
                                    int64_t head, int64_t first) {
    const AttentionShape *shape = &op->shape;
    const int64_t end = min64(first + QUERY_BLOCK, span_around(op, sequence, first).end);
    const int64_t keys_end = attention_keys_end(op, sequence, end - 1);
    const int64_t key_head = head / (shape->heads / shape->kv_heads);
    *block = (QueryBlock){
        .op = op,
        .sequence = sequence,
        .head = head,
        .first = first,
        .count = end - first,
        .size = shape->head_size,
        .value_size = shape->value_size,
        .keys =
            head_in(shape, op->k, shape->kv_stride, shape->head_size, sequence, key_head, keys_end),
        .values = head_in(shape, op->v, shape->kv_stride, shape->value_size, sequence, key_head,
                          keys_end),
        .log_sum_exp = op->log_sum_exp + (sequence * shape->heads + head) * shape->seq_len + first,
        .scale = (float)(LOG2_E * shape->scale),
        .cap = (float)(shape->soft_cap / shape->scale)};
    block->queries = block_rows(block, op->q, shape->q_stride, block->size);
    block->out = block_rows(block, op->out, shape->heads * block->value_size, block->value_size);
    block_masks_fill(&block->masks, op, sequence, head, first, block->count);
}

INLINE Keys keys_from(const QueryBlock *block, int64_t key) {
    return (Keys){key, round_up(min64(KEY_BLOCK, block->keys.rows - key), KEY_TILE)};
}

/* Those of `keys` that the strip from query i on may see; the count may be below 1. */
INLINE Keys keys_seen(const QueryBlock *block, Keys keys, int64_t i) {
    if (block->op->shape.mask != ATTENTION_CAUSAL)
        return keys;
    int64_t skipped = max64(block->masks.starts[i] - keys.first, 0) / KEY_TILE * KEY_TILE;
    int64_t reach = max64(block->first + i + STRIP - keys.first, 0);
    return (Keys){keys.first + skipped, min64(keys.count, round_up(reach, KEY_TILE)) - skipped};
}

/* Of the keys and values after `keys`. */
INLINE void fetch_following(const QueryBlock *block, Keys keys, Fetch fetches[2]) {
    fetches[0] =
        fetch_corner(view_from(block->keys, keys.first + KEY_BLOCK, 0), KEY_BLOCK, block->size);
    fetches[1] = fetch_corner(view_from(block->values, keys.first + KEY_BLOCK, 0), KEY_BLOCK,
                              block->value_size);
}

INLINE int64_t block_words(const AttentionShape *shape) {
    return QUERY_BLOCK * round_up(max64(shape->head_size, shape->value_size), TILE_COLUMNS);
}

INLINE void clear_strips(const QueryBlock *block, int64_t size, float *strips) {
    memset(strips, 0, (size_t)(round_up(block->count, STRIP) * strip_depth(size)) * sizeof(float));
}

INLINE void read_strips(View rows, float *to) {
    pack_transposed(rows, rows.rows, words_for(rows.columns),
                    (Panels){to, STRIP, STRIP * strip_depth(rows.columns)});
}

/* Writes strips of floats as rows, each times its factor. */
static inline void write_strips(View to, const float *strips, const float factors[QUERY_BLOCK]) {
    for (int64_t i = 0; i < to.rows; i += LANES)
        for (int64_t d = 0; d < to.columns; d += LANES) {
            const float *from =
                strips + (i / STRIP * strip_depth(to.columns) + d) * STRIP + i % STRIP;
            Floats square[LANES];
            UNROLL
            for (int row = 0; row < LANES; row++)
                square[row] = load(from + row * STRIP) * load(factors + i);
            transpose(square);
            for (int64_t row = 0; row < min64(LANES, to.rows - i); row++)
                store_some(to.dtype, to.data, (i + row) * to.stride + d, to.columns - d,
                           square[row]);
        }
}

/* To [keys, KEY_PITCH], for multiply_scores(). */
static inline void read_along(View head, Keys keys, float *to) {
    pack_along(view_from(head, keys.first, 0), keys.count, words_for(head.columns), to, KEY_PITCH);
}

static __attribute__((noinline)) void cap_scores(float *scores, int64_t keys, float cap) {
    const float inverse = 1 / cap;
    for (float *at = scores; at < scores + keys * STRIP; at += LANES)
        store(at, cap * hyperbolic_tangent(load(at) * inverse));
}

/* The capped dot products of the strip from query i on with the keys that it may see, −∞ where
 * hidden. */
INLINE void score_strip(const QueryBlock *block, const float *rows, Keys seen, const float *strips,
                        int64_t i, float *scores) {
    multiply_scores(rows, seen.count, strips + i * strip_depth(block->size), block->size, scores);
    if (block->cap > 0)
        cap_scores(scores, seen.count, block->cap);
    if (block->op->shape.mask != ATTENTION_CAUSAL) {
        mask_last_keys(scores, block->keys.rows - seen.first, seen.count);
        return;
    }
    mask_scores(scores, seen.count, block->first + i - seen.first, block->op->shape.window);
    mask_documents(scores, seen.first, seen.count, block->masks.starts + i);
}
