/* The matmuls inside tiled attention, and the layouts that they read. attention_products.c does
 * them in vector registers; a build that sets AMX has amx/attention_products.c in its place. */
#pragma once

#include "kernels/cpu/gemm/attention_masks.h"

enum {
    /* Matmuls take keys and queries in multiples of these. */
    KEY_TILE = AMX ? 32 : TILE_ROWS,
    QUERY_TILE = AMX ? 32 : WORD,
    KEY_BLOCK = 96,
    KEY_PITCH = ATTENTION_MAX_HEAD_SIZE + 16, /* so that rows do not share cache sets */
    KEY_WORDS = KEY_BLOCK * KEY_PITCH,
    SCORE_WORDS = KEY_BLOCK * STRIP,
    FACTOR_PITCH = QUERY_BLOCK / WORD + 16,
};
_Static_assert(KEY_BLOCK % KEY_TILE == 0 && STRIP % QUERY_TILE == 0, "blocks are whole tiles");

/* Whole tiles of keys. Those past the last that a block sees read as zeros, and are hidden. */
typedef struct {
    int64_t first, count;
} Keys;

/* Whole tiles of a block's queries. */
typedef struct {
    int64_t first, count;
} Queries;

/* A block's queries lie in strips of [strip_depth, STRIP]. */
INLINE int64_t strip_depth(int64_t size) {
    return round_up(size, LANES);
}

/* Each build has its own. */
#define products_begin VARIANT(products_begin)
#define products_end VARIANT(products_end)
#define multiply_scores VARIANT(multiply_scores)
#define read_across VARIANT(read_across)
#define add_weighted_rows VARIANT(add_weighted_rows)
#define add_to_keys VARIANT(add_to_keys)

/* A thread multiplies only between these two, and calls no library's matmul there. */
void products_begin(void);
void products_end(void);

/* scores[j][lane] = rows[j] · strip[lane] for `count` rows of KEY_PITCH. Rows and strip have zeros
 * up to a whole vector of words. */
void multiply_scores(const float *rows, int64_t count, const float *strip, int64_t size,
                     float *scores);

/* To KEY_WORDS for add_weighted_rows(). Without pairs, that is [keys, KEY_PITCH]. */
void read_across(View head, Keys keys, float *to);

/* strip[d][lane] += Σ rows[used.first + j][d] · weights[j][lane] over the used rows. The size is
 * even. */
void add_weighted_rows(const float *rows, Keys used, const float *weights, int64_t size,
                       float *strip, Fetch *fetch);

/* sums[j] += Σ factors[j][i] · panels[i] for `count` keys, over the queries that `seeing` has for
 * the key's tile. Factors are [count, FACTOR_PITCH], sums [count, strip_depth], and panels of
 * [QUERY_BLOCK / WORD, TILE_COLUMNS] lie QUERY_BLOCK · TILE_COLUMNS apart. */
void add_to_keys(const float *factors, int64_t count, const Queries *seeing, const float *panels,
                 int64_t size, float *sums);
