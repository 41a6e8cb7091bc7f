/* A task takes one key/value head of one span with all its query heads, so it alone writes
 * their gradients. Where that leaves threads idle, several tasks share a head's query blocks and
 * their sums are added in a fixed order. */
#include <omp.h>

#include "kernels/cpu/gemm/attention_tiles.h"
#include "kernels/cpu/gemm/declarations.h"

/* One thread's scratch. */
typedef struct {
    float *d_keys, *d_values;           /* [span, strip_depth], and a tile of rows more */
    float *queries, *d_out, *d_queries; /* strips */
    float *query_rows, *d_out_rows;     /* panels of [QUERY_BLOCK / WORD, TILE_COLUMNS] */
    float *keys, *values, *keys_across; /* [KEY_BLOCK, KEY_PITCH] */
    float *scores, *d_scores;           /* [KEY_BLOCK, STRIP] */
    float *value_factors, *key_factors; /* [KEY_BLOCK, FACTOR_PITCH]: weights and d_scores */
} Slot;

static int64_t span_words(const AttentionShape *shape, int64_t positions) {
    const int64_t depth = strip_depth(max64(shape->head_size, shape->value_size));
    return round_up((positions + KEY_TILE) * depth, 16);
}

static int64_t sums_words(const AttentionShape *shape) {
    return span_words(shape, shape->seq_len);
}

static int64_t slot_words(const AttentionShape *shape) {
    return 2 * sums_words(shape) + 5 * block_words(shape) + 3 * KEY_WORDS + 2 * SCORE_WORDS +
           2 * KEY_BLOCK * FACTOR_PITCH;
}

/* Sharing never makes more tasks than threads, so one slot a thread is always enough. */
int64_t VARIANT(attention_scratch_bytes)(const AttentionShape *shape, int threads) {
    return threads * slot_words(shape) * (int64_t)sizeof(float);
}

static Slot slot_at(const AttentionShape *shape, void *scratch, int64_t index) {
    const int64_t block = block_words(shape);
    Slot slot = {.d_keys = (float *)scratch + index * slot_words(shape)};
    slot.d_values = slot.d_keys + sums_words(shape);
    slot.queries = slot.d_values + sums_words(shape);
    slot.d_out = slot.queries + block;
    slot.d_queries = slot.d_out + block;
    slot.query_rows = slot.d_queries + block;
    slot.d_out_rows = slot.query_rows + block;
    slot.keys = slot.d_out_rows + block;
    slot.values = slot.keys + KEY_WORDS;
    slot.keys_across = PAIRED ? slot.values + KEY_WORDS : slot.keys;
    slot.scores = slot.values + 2 * KEY_WORDS;
    slot.d_scores = slot.scores + SCORE_WORDS;
    slot.value_factors = slot.d_scores + SCORE_WORDS;
    slot.key_factors = slot.value_factors + KEY_BLOCK * FACTOR_PITCH;
    return slot;
}

static void read_panels(View rows, float *to) {
    pack_across(rows, rows.columns, round_up(rows.rows, QUERY_TILE) / WORD,
                (Panels){to, TILE_COLUMNS, QUERY_BLOCK * TILE_COLUMNS});
}

/* What each query of a block takes from its exponents, and from its weights' gradients. */
typedef struct {
    float log_sum[QUERY_BLOCK], dot[QUERY_BLOCK];
} Offsets;

static void find_offsets(const QueryBlock *block, View d_out, Offsets *offsets) {
    *offsets = (Offsets){0};
    for (int64_t i = 0; i < block->count; i++) {
        Floats sum = {0};
        for (int64_t d = 0; d < block->value_size; d += LANES)
            sum += view_load(block->out, i, d) * view_load(d_out, i, d);
        offsets->log_sum[i] = block->log_sum_exp[i] * LOG2_E;
        offsets->dot[i] = lane_sum(sum);
    }
}

/* 1 − tanh² from a capped score, and 0 from a hidden one. */
INLINE Floats cap_slope(Floats score, float inverse_cap) {
    const Floats tangent = score * inverse_cap;
    return larger(1 - tangent * tangent, splat(0));
}

/* weight = 2^(score − log_sum) and d_score = weight · (d_weight − d_out·out), for the strip from
 * query i on. Both go to the factors from `row` on, and d_score also replaces d_weight. */
INLINE void softmax_backward(const QueryBlock *block, const Offsets *offsets, Slot slot, Keys keys,
                             int64_t row, int64_t i, const bool drops, const bool caps) {
    const float scale = block->scale, inverse_cap = caps ? 1 / block->cap : 0;
    for (int64_t j = 0; j < keys.count; j += 2)
        for (int64_t lane = 0; lane < STRIP; lane += 2 * LANES) {
            Floats weight[2][2], d_score[2][2];
            UNROLL
            for (int corner = 0; corner < 4; corner++) {
                const int down = corner / 2, right = corner % 2;
                const int64_t column = lane + right * LANES, at = (j + down) * STRIP + column;
                Floats kept =
                    drops ? dropout_factors(&block->masks, i + column, keys.first + j + down)
                          : splat(1);
                Floats plain = power_of_two(load(slot.scores + at) * scale -
                                            load(offsets->log_sum + i + column));
                weight[down][right] = plain * kept;
                d_score[down][right] =
                    plain * (load(slot.d_scores + at) * kept - load(offsets->dot + i + column));
                if (caps)
                    d_score[down][right] *= cap_slope(load(slot.scores + at), inverse_cap);
            }
            UNROLL
            for (int n = 0; n < 2; n++) {
                const int64_t at = (row + j + n) * FACTOR_PITCH + (i + lane) / WORD;
                store_along(slot.value_factors + at, weight[n][0], weight[n][1]);
                store_along(slot.key_factors + at, d_score[n][0], d_score[n][1]);
                store_across(slot.d_scores + j / WORD * STRIP + lane + n * LANES, STRIP,
                             d_score[0][n], d_score[1][n]);
            }
        }
}

/* The queries that can see some key of the tile from `key` on. They lie in strips for which
 * keys_seen() has that tile, so their factors have been written. */
static Queries queries_seeing(const QueryBlock *block, int64_t key) {
    const int64_t length = block->op->shape.seq_len, last = min64(key + KEY_TILE, length) - 1;
    const int64_t end =
        document_end(&block->op->documents, block->sequence * length + last, length);
    const int64_t from = attention_seen_from(block->op, block->sequence, key);
    const int64_t first = max64(from - block->first, 0) / QUERY_TILE * QUERY_TILE;
    return (Queries){first, round_up(min64(block->count, end - block->first), QUERY_TILE) - first};
}

static void add_key_gradients(const QueryBlock *block, Keys keys, const Slot *slot) {
    const int64_t size = block->size, value_size = block->value_size;
    const int64_t row = keys.first - span_around(block->op, block->sequence, block->first).first;
    Queries seeing[KEY_BLOCK / KEY_TILE];
    for (int64_t j = 0; j < keys.count; j += KEY_TILE)
        seeing[j / KEY_TILE] = queries_seeing(block, keys.first + j);
    add_to_keys(slot->value_factors, keys.count, seeing, slot->d_out_rows, value_size,
                slot->d_values + row * strip_depth(value_size));
    add_to_keys(slot->key_factors, keys.count, seeing, slot->query_rows, size,
                slot->d_keys + row * strip_depth(size));
}

static void meet_keys(const QueryBlock *block, const Offsets *offsets, Keys all, const Slot *slot) {
    const int64_t size = block->size, value_size = block->value_size;
    Fetch following[2];
    fetch_following(block, all, following);
    read_along(block->keys, all, slot->keys);
    read_along(block->values, all, slot->values);
    if (PAIRED)
        read_across(block->keys, all, slot->keys_across);
    for (int64_t i = 0; i < block->count; i += STRIP) {
        Keys seen = keys_seen(block, all, i);
        if (seen.count <= 0)
            continue;
        const int64_t row = seen.first - all.first, strip = i * strip_depth(size);
        score_strip(block, slot->keys + row * KEY_PITCH, seen, slot->queries, i, slot->scores);
        multiply_scores(slot->values + row * KEY_PITCH, seen.count,
                        slot->d_out + i * strip_depth(value_size), value_size, slot->d_scores);
        if (block->cap > 0)
            softmax_backward(block, offsets, *slot, seen, row, i, block->masks.drops, true);
        else if (block->masks.drops)
            softmax_backward(block, offsets, *slot, seen, row, i, true, false);
        else
            softmax_backward(block, offsets, *slot, seen, row, i, false, false);
        add_weighted_rows(slot->keys_across, (Keys){row, seen.count}, slot->d_scores, size,
                          slot->d_queries + strip, &following[i / STRIP % 2]);
    }
    add_key_gradients(block, all, slot);
}

static void backward_block(const Attention *op, int64_t sequence, int64_t head, int64_t first,
                           const Slot *slot) {
    QueryBlock block;
    query_block_open(&block, op, sequence, head, first);
    View d_out = block_rows(&block, op->d_out, block.out.stride, block.value_size);
    Offsets offsets;
    find_offsets(&block, d_out, &offsets);
    read_panels(block.queries, slot->query_rows);
    read_panels(d_out, slot->d_out_rows);
    read_strips(block.queries, slot->queries);
    read_strips(d_out, slot->d_out);
    clear_strips(&block, block.size, slot->d_queries);
    products_begin();
    for (int64_t key = attention_first_seen(op, sequence, first); key < block.keys.rows;
         key += KEY_BLOCK)
        meet_keys(&block, &offsets, keys_from(&block, key), slot);
    products_end();

    float scales[QUERY_BLOCK];
    for (int i = 0; i < QUERY_BLOCK; i++)
        scales[i] = (float)op->shape.scale;
    write_strips(block_rows(&block, op->d_q, block.queries.stride, block.size), slot->d_queries,
                 scales);
}

/* `group` counts key/value heads through the batch. */
static void run_task(const Attention *op, int64_t group, Span span, int64_t part, int64_t parts,
                     Slot slot) {
    const AttentionShape *shape = &op->shape;
    int64_t heads = shape->heads / shape->kv_heads;
    int64_t blocks = divide_up(span.end - span.first, QUERY_BLOCK);
    const size_t bytes = (size_t)span_words(shape, span.end - span.first) * sizeof(float);
    memset(slot.d_keys, 0, bytes);
    memset(slot.d_values, 0, bytes);
    for (int64_t item = part; item < heads * blocks; item += parts)
        backward_block(op, group / shape->kv_heads, group % shape->kv_heads * heads + item % heads,
                       span.first + item / heads * QUERY_BLOCK, &slot);
}

/* Adds up the key and value gradients of `parts` slots from `slot` on. */
static void write_group(const Attention *op, int64_t group, Span span, int64_t parts, Slot slot) {
    const AttentionShape *shape = &op->shape;
    const int64_t apart = slot_words(shape);
    for (int values = 0; values < 2; values++) {
        const int64_t size = values ? shape->value_size : shape->head_size;
        const int64_t pitch = strip_depth(size);
        const float *sums = values ? slot.d_values : slot.d_keys;
        const float scale = values ? 1 : (float)shape->scale;
        View to = head_in(shape, values ? op->d_v : op->d_k, shape->kv_stride, size,
                          group / shape->kv_heads, group % shape->kv_heads, shape->seq_len);
        for (int64_t j = span.first; j < span.end; j++)
            for (int64_t d = 0; d < to.columns; d += LANES) {
                Floats sum = {0};
                for (int64_t part = 0; part < parts; part++)
                    sum += load(sums + part * apart + (j - span.first) * pitch + d);
                store_some(to.dtype, to.data, j * to.stride + d, to.columns - d, sum * scale);
            }
    }
}

/* Takes the spans that begin at one of the `count` positions from `from` on, each alone. */
static void run_spans(const Attention *op, int64_t group, int64_t from, int64_t count, Slot slot) {
    for (int64_t position = from; position < min64(from + count, op->shape.seq_len);) {
        const Span span = span_around(op, group / op->shape.kv_heads, position);
        if (span.first == position) {
            run_task(op, group, span, 0, 1, slot);
            write_group(op, group, span, 1, slot);
        }
        position = span.end;
    }
}

void VARIANT(attention_backward)(const Attention *op, void *scratch) {
    const AttentionShape *shape = &op->shape;
    const int64_t groups = shape->batch * shape->kv_heads, parts = omp_get_max_threads() / groups;
    const bool by_document = shape->mask != ATTENTION_CAUSAL && shape->has_documents;
    if (by_document || parts <= 1) {
        const int64_t run = by_document ? QUERY_BLOCK : shape->seq_len;
        const int64_t runs = divide_up(shape->seq_len, run);
#pragma omp parallel for schedule(dynamic)
        for (int64_t task = 0; task < groups * runs; task++)
            run_spans(op, task / runs, task % runs * run, run,
                      slot_at(shape, scratch, omp_get_thread_num()));
        return;
    }
    const Span whole = {0, shape->seq_len};
#pragma omp parallel for
    for (int64_t task = 0; task < groups * parts; task++)
        run_task(op, task / parts, whole, task % parts, parts, slot_at(shape, scratch, task));
#pragma omp parallel for
    for (int64_t group = 0; group < groups; group++)
        write_group(op, group, whole, parts, slot_at(shape, scratch, group * parts));
}
