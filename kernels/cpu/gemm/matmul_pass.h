/* A pass of the matmul: a block of the result, over one part of the depth.
 *
 * Its owner packs a block of b into the second-level cache and passes bands of a over it. While one
 * band is multiplied the next is fetched and packed, a slice at a time, so the arithmetic hardly
 * waits for memory, whatever a's layout and stride. Bands are claimed one by one, so a thread that
 * has run out of work can steal some. Who multiplies a band does not change a bit of it.
 */
#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "kernels/cpu/gemm/pack.h"
#include "kernels/cpu/gemm/tile.h"

/* Sizes are in words. */
enum {
    BLOCK = 8192 * LANES, /* of b: about half of the cache that comes with such vectors */
    SHALLOW = 256,
    DEEP = LANES == 16 && !PAIRED ? 2 * SHALLOW : SHALLOW,
    TASK_SUMS = 2112 * (BLOCK / (2 * SHALLOW)),
    GROUP = 3 * LANES,                       /* whole tiles and whole vectors */
    TRANSPOSED_BAND = LANES == 16 ? 96 : 48, /* whole groups */
    ROW_PITCH = DEEP + 16,                   /* so that rows do not share cache sets */
};

typedef struct {
    const Matmul *op;
    View a, b, c;
    int64_t words;
    bool first, last;
    Panels panels;  /* b, packed */
    float *partial; /* sums over the earlier parts of the depth, tile by tile */
} Pass;

/* One thread's. `pass` holds from when its bands are offered until all are done. */
typedef struct {
    float a[2][TRANSPOSED_BAND * ROW_PITCH];
    float b[BLOCK / SHALLOW * (SHALLOW + 1)];
    float partial[TASK_SUMS];
    Pass pass;
    _Alignas(CACHE_LINE) atomic_int_fast64_t unclaimed; /* bands; below 1 there are none */
    atomic_int_fast64_t stolen_and_done;
} Scratch;

/* A transposed a costs more to pack, so it meets more columns at a time. */
static inline int64_t pass_depth(const Matmul *op) {
    return op->a.transposed ? SHALLOW : DEEP;
}

static void pack_b(const Pass *pass) {
    Panels panels = {pass->panels.data, TILE_COLUMNS, pass->panels.pitch};
    const int64_t columns = pass->c.columns, ahead = 8;
    if (pass->op->b.transposed) {
        pack_transposed(pass->b, columns, pass->words, panels);
        return;
    }
    for (int64_t word = 0; word < pass->words; word++, panels.data += TILE_COLUMNS) {
        View rows = view_from(pass->b, word * WORD, 0);
        fetch_all(fetch_corner(view_from(rows, ahead, 0), WORD, columns));
        pack_across(rows, columns, 1, panels);
    }
}

/* A band of a on its way to [TILE_ROWS, ROW_PITCH] or, if it is transposed, to groups of [depth,
 * GROUP]. It goes in slices of those rows. */
typedef struct {
    View from;
    float *to;
    bool transposed;
    int64_t left, slice;
    int64_t width; /* of the source, in elements */
} Band;

static int64_t band_rows(const Pass *pass) {
    return pass->op->a.transposed ? TRANSPOSED_BAND : TILE_ROWS;
}

static Band band_at(const Pass *pass, int64_t row, float *to, int64_t slices) {
    int64_t rows = min64(band_rows(pass), pass->c.rows - row);
    if (rows <= 0)
        return (Band){.from = pass->a};
    if (pass->op->a.transposed)
        return (Band){view_from(pass->a, 0, row),     to,  true, pass->words,
                      divide_up(pass->words, slices), rows};
    return (Band){view_from(pass->a, row, 0), to, false, TILE_ROWS, divide_up(TILE_ROWS, slices),
                  pass->words * WORD};
}

INLINE int64_t slice_rows(const Band *band) {
    return min64(band->slice, band->left) * (band->transposed ? WORD : 1);
}

static void pack_slice(Band *band) {
    int64_t count = min64(band->slice, band->left);
    if (band->transposed)
        pack_across(band->from, band->width, count, (Panels){band->to, GROUP, GROUP * ROW_PITCH});
    else
        pack_along(band->from, count, words_for(band->width), band->to, ROW_PITCH);
    band->from = view_from(band->from, slice_rows(band), 0);
    band->to += count * (band->transposed ? GROUP : ROW_PITCH);
    band->left -= count;
}

/* For tiles at the result's edges. */
static void write_tile(const Matmul *op, View c, const float *sums) {
    for (int64_t r = 0; r < min64(TILE_ROWS, c.rows); r++)
        for (int64_t j = 0; j < min64(TILE_COLUMNS, c.columns); j += LANES) {
            int64_t at = r * c.stride + j;
            Floats value = load(sums + r * TILE_COLUMNS + j);
            if (op->accumulate)
                value += load_some(c.dtype, c.data, at, c.columns - j);
            store_some(c.dtype, c.data, at, c.columns - j, value);
        }
}

INLINE void write_whole_tile(TileSums *sums, DType dtype, void *to, int64_t stride,
                             bool accumulate) {
    if (dtype == DTYPE_F32) {
        if (accumulate)
            tile_add(sums, to, stride);
        tile_store(sums, to, stride);
        return;
    }
    if (WITH_F16 && dtype == DTYPE_F16) {
        EACH_SUM (sums, r, v) {
            const int64_t at = r * stride + v * LANES;
            if (accumulate)
                sums->at[r][v] += load_some(DTYPE_F16, to, at, LANES);
            store_some(DTYPE_F16, to, at, LANES, sums->at[r][v]);
        }
        return;
    }
    if (accumulate) {
        EACH_SUM (sums, r, v)
            sums->at[r][v] += load_some(DTYPE_BF16, to, r * stride + v * LANES, LANES);
    }
    EACH_SUM (sums, r, v)
        if (v % 2 == 0)
            store_two_rounded((Bf16 *)to + r * stride + v * LANES, sums->at[r][v],
                              sums->at[r][v + 1]);
}

/* The tile of `strip` that begins at `column`. */
INLINE void multiply_tile(const Pass *pass, Tile tile, const int vectors, const View *strip,
                          int64_t column, float *partial) {
    void *to = dtype_at(strip->dtype, strip->data, column);
    const bool whole = vectors == TILE_VECTORS && pass->last && strip->rows >= TILE_ROWS &&
                       strip->columns - column >= TILE_COLUMNS;
    if (whole)
        fetch_tile(to, strip->dtype, strip->stride);
    else if (!(pass->first && pass->last))
        fetch_tile(partial, DTYPE_F32, TILE_COLUMNS);
    if (whole && !pass->first)
        fetch_tile(partial, DTYPE_F32, TILE_COLUMNS);
    TileSums sums;
    tile_sum(tile, TILE_ROWS, vectors, &sums);
    if (!pass->first)
        tile_add(&sums, partial, TILE_COLUMNS);
    if (whole) {
        write_whole_tile(&sums, strip->dtype, to, strip->stride, pass->op->accumulate);
    } else if (pass->last) {
        float edge[TILE_ROWS * TILE_COLUMNS];
        tile_store(&sums, edge, TILE_COLUMNS);
        write_tile(pass->op, view_from(*strip, 0, column), edge);
    } else {
        tile_store(&sums, partial, TILE_COLUMNS);
    }
}

INLINE void multiply_tiles(const Pass *pass, Tile tile, int64_t row) {
    const View strip = view_from(pass->c, row, 0);
    float *partial = pass->partial;
    if (!(pass->first && pass->last))
        partial += row * round_up(strip.columns, TILE_COLUMNS);
    int64_t column = 0;
    for (; strip.columns - column > TILE_COLUMNS / 2;
         column += TILE_COLUMNS, tile.b += pass->panels.pitch)
        multiply_tile(pass, tile, TILE_VECTORS, &strip, column, partial + column * TILE_ROWS);
    if (column < strip.columns)
        multiply_tile(pass, tile, TILE_VECTORS / 2, &strip, column, partial + column * TILE_ROWS);
}

/* The result's TILE_ROWS rows from `row` on. */
static __attribute__((noinline)) void multiply(const Pass *pass, int64_t row, const float *strip,
                                               Fetch *fetch) {
    const float *b = pass->panels.data;
    if (pass->op->a.transposed)
        multiply_tiles(pass, (Tile){strip, b, 1, GROUP, pass->words, fetch}, row);
    else
        multiply_tiles(pass, (Tile){strip, b, ROW_PITCH, 1, pass->words, fetch}, row);
}

static int64_t band_count(const Pass *pass) {
    return divide_up(pass->c.rows, band_rows(pass));
}

enum { NO_BAND = -1 };

/* The first row of a band that is now the caller's. The pass may be read only after that. */
static int64_t claim_band(Scratch *owner) {
    const int64_t left = atomic_fetch_sub(&owner->unclaimed, 1);
    return left < 1 ? NO_BAND : (band_count(&owner->pass) - left) * band_rows(&owner->pass);
}

/* Multiplies bands of the owner's pass until none is unclaimed, and says how many. */
static int64_t multiply_bands(Scratch *owner, Scratch *own) {
    int64_t first = claim_band(owner), count = 0;
    if (first == NO_BAND)
        return 0;
    const Pass *pass = &owner->pass;
    const int64_t band = band_rows(pass);
    Band next = band_at(pass, first, own->a[0], 1);
    pack_slice(&next);
    for (int64_t following; first != NO_BAND; first = following, count++) {
        following = claim_band(owner);
        next = band_at(pass, following == NO_BAND ? pass->c.rows : following,
                       own->a[(count + 1) % 2], band / TILE_ROWS);
        for (int64_t r = 0; r < min64(band, pass->c.rows - first); r += TILE_ROWS) {
            Fetch fetch = fetch_corner(next.from, slice_rows(&next), next.width);
            multiply(pass, first + r, own->a[count % 2] + r / GROUP * GROUP * ROW_PITCH + r % GROUP,
                     &fetch);
            pack_slice(&next);
        }
    }
    return count;
}

/* `pass` has all but its panels and partial sums, which lie in `own`. */
static void pass_run(Pass pass, Scratch *own) {
    pass.panels = (Panels){own->b, TILE_COLUMNS, (pass_depth(pass.op) + 1) * TILE_COLUMNS};
    pass.partial = own->partial;
    own->pass = pass;
    pack_b(&pass);
    atomic_store(&own->stolen_and_done, 0);
    atomic_store(&own->unclaimed, band_count(&pass));
    const int64_t stolen = band_count(&pass) - multiply_bands(own, own);
    while (atomic_load(&own->stolen_and_done) < stolen)
        sched_yield();
}

/* A thief must first bring the block of b into its own cache, and it holds two bands at a time
 * that the owner may have to wait for. So it leaves a pass's last few bands alone. */
static bool pass_steal(Scratch *owner, Scratch *own) {
    const int64_t few = 3;
    if (atomic_load(&owner->unclaimed) <= few)
        return false;
    atomic_fetch_add(&owner->stolen_and_done, multiply_bands(owner, own));
    return true;
}
