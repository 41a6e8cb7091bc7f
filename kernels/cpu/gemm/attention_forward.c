#include <float.h>
#include <omp.h>

#include "kernels/cpu/gemm/attention_tiles.h"
#include "kernels/cpu/gemm/declarations.h"

/* The softmax of a block's queries over the keys so far. `out` and `sum` are relative to `max`. */
typedef struct {
    float max[QUERY_BLOCK], sum[QUERY_BLOCK];
    float *out; /* strips */
} Running;

/* Raises the strip's running maximum to cover its scores, and rescales its sums to match. */
static void raise_maximum(const QueryBlock *block, const float *scores, int64_t keys, int64_t i,
                          Running *so_far) {
    Floats top[TILE_VECTORS], fade[TILE_VECTORS];
    EACH_VECTOR (v)
        top[v] = splat(-INFINITY);
    for (int64_t j = 0; j < keys; j++) {
        EACH_VECTOR (v)
            top[v] = larger(load(scores + j * STRIP + v * LANES), top[v]);
    }
    EACH_VECTOR (v) {
        float *max = so_far->max + i + v * LANES, *sum = so_far->sum + i + v * LANES;
        Floats old = load(max);
        store(max, larger(top[v] * block->scale, old));
        fade[v] = power_of_two(old - load(max));
        store(sum, load(sum) * fade[v]);
    }
    float *out = so_far->out + i * strip_depth(block->value_size);
    for (int64_t d = 0; d < block->value_size; d++, out += STRIP) {
        EACH_VECTOR (v)
            store(out + v * LANES, load(out + v * LANES) * fade[v]);
    }
}

/* Turns the strip's scores, in place, into weights for add_weighted_rows(). */
INLINE void weigh_scores(const QueryBlock *block, float *scores, Keys keys, int64_t i,
                         Running *so_far, const bool drops) {
    const float scale = block->scale;
    for (int64_t lane = 0; lane < STRIP; lane += LANES) {
        Floats max = load(so_far->max + i + lane), total = {0};
        for (int64_t j = 0; j < keys.count; j += 2) {
            Floats even = power_of_two(load(scores + j * STRIP + lane) * scale - max);
            Floats odd = power_of_two(load(scores + (j + 1) * STRIP + lane) * scale - max);
            total += even + odd;
            if (drops) {
                even *= dropout_factors(&block->masks, i + lane, keys.first + j);
                odd *= dropout_factors(&block->masks, i + lane, keys.first + j + 1);
            }
            store_across(scores + j / WORD * STRIP + lane, STRIP, even, odd);
        }
        store(so_far->sum + i + lane, load(so_far->sum + i + lane) + total);
    }
}

static void attend_block(const QueryBlock *block, float *scratch) {
    const int64_t size = block->value_size, words = block_words(&block->op->shape);
    float *queries = scratch, *keys = queries + 2 * words;
    float *values = keys + KEY_WORDS, *scores = values + KEY_WORDS;
    Running so_far = {.out = queries + words};
    for (int i = 0; i < QUERY_BLOCK; i++)
        so_far.max[i] = -FLT_MAX; /* finite, since all of a query's first block may be hidden */
    clear_strips(block, size, so_far.out);
    read_strips(block->queries, queries);

    products_begin();
    for (int64_t key = attention_first_seen(block->op, block->sequence, block->first);
         key < block->keys.rows; key += KEY_BLOCK) {
        Keys all = keys_from(block, key);
        Fetch following[2];
        fetch_following(block, all, following);
        read_along(block->keys, all, keys);
        read_across(block->values, all, values);
        for (int64_t i = 0; i < block->count; i += STRIP) {
            Keys seen = keys_seen(block, all, i);
            if (seen.count <= 0)
                continue;
            const Keys used = {seen.first - key, seen.count};
            score_strip(block, keys + used.first * KEY_PITCH, seen, queries, i, scores);
            raise_maximum(block, scores, seen.count, i, &so_far);
            if (block->masks.drops)
                weigh_scores(block, scores, seen, i, &so_far, true);
            else
                weigh_scores(block, scores, seen, i, &so_far, false);
            add_weighted_rows(values, used, scores, size, so_far.out + i * strip_depth(size),
                              &following[i / STRIP % 2]);
        }
    }
    products_end();

    for (int64_t i = 0; i < block->count; i++) {
        block->log_sum_exp[i] = so_far.max[i] * LN_2 + logf(so_far.sum[i]);
        so_far.sum[i] = 1 / so_far.sum[i];
    }
    write_strips(block->out, so_far.out, so_far.sum);
}

/* Takes the blocks that begin at one of the QUERY_BLOCK positions from `from` on. */
static void attend_blocks(const Attention *op, int64_t sequence, int64_t head, int64_t from,
                          float *scratch) {
    const Span span = span_around(op, sequence, from);
    int64_t first = min64(span.first + round_up(from - span.first, QUERY_BLOCK), span.end);
    while (first < min64(from + QUERY_BLOCK, op->shape.seq_len)) {
        QueryBlock block;
        query_block_open(&block, op, sequence, head, first);
        attend_block(&block, scratch);
        first += block.count;
    }
}

/* The backward pass needs more scratch, and says how much. */
void VARIANT(attention_forward)(const Attention *op, void *scratch) {
    const AttentionShape *shape = &op->shape;
    const int64_t blocks = divide_up(shape->seq_len, QUERY_BLOCK);
    const int64_t own_bytes = VARIANT(attention_scratch_bytes)(shape, 1);
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < shape->batch * shape->heads * blocks; task++) {
        int64_t head = task / blocks, index = blocks - 1 - task % blocks; /* longest first */
        attend_blocks(op, head / shape->heads, head % shape->heads, index * QUERY_BLOCK,
                      (float *)((char *)scratch + omp_get_thread_num() * own_bytes));
    }
}
