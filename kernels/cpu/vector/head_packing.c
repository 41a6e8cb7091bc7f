#include "kernels/cpu/vector/declarations.h"

/* A head's place is worked out once for this many tokens. */
enum { TILE_TOKENS = 32, TILE_COLUMNS = 8 * LANES };

/* One head of one part, of some tokens. */
typedef struct {
    int part;
    int64_t head, first, tokens;
} Tile;

static void *tile_row(const HeadPacking *op, Tile tile, int64_t t) {
    const HeadColumns *row = &op->row;
    return dtype_at(op->dtype, op->rows,
                    (tile.first + t) * row->stride + row->columns[tile.part] +
                        tile.head * row->sizes[tile.part]);
}

static void *tile_packed(const HeadPacking *op, Tile tile, PackedPlace place, int64_t t) {
    return dtype_at(op->dtype, op->packed, place.first + (tile.first + t) * place.stride);
}

static void pack_tile(const HeadPacking *op, Tile tile) {
    const size_t bytes = (size_t)(op->row.sizes[tile.part] * dtype_size(op->dtype));
    for (int64_t copy = 0; copy < packing_copies(&op->row, tile.part); copy++) {
        const PackedPlace place = packed_place(op, tile.part, tile.head, copy);
        for (int64_t t = 0; t < tile.tokens; t++)
            memcpy(tile_packed(op, tile, place, t), tile_row(op, tile, t), bytes);
    }
}

/* Of the head's columns from `from` to below `end`, which are at most TILE_COLUMNS. */
static void sum_copies(const HeadPacking *op, Tile tile, int64_t from, int64_t end) {
    const DType dtype = op->dtype;
    Floats sums[TILE_TOKENS][TILE_COLUMNS / LANES];
    for (int64_t t = 0; t < tile.tokens; t++)
        for (int64_t i = from; i < end; i += LANES)
            sums[t][(i - from) / LANES] =
                op->accumulate ? load_some(dtype, tile_row(op, tile, t), i, end - i) : splat(0);
    for (int64_t copy = 0; copy < packing_copies(&op->row, tile.part); copy++) {
        const PackedPlace place = packed_place(op, tile.part, tile.head, copy);
        for (int64_t t = 0; t < tile.tokens; t++)
            for (int64_t i = from; i < end; i += LANES)
                sums[t][(i - from) / LANES] +=
                    load_some(dtype, tile_packed(op, tile, place, t), i, end - i);
    }
    for (int64_t t = 0; t < tile.tokens; t++)
        for (int64_t i = from; i < end; i += LANES)
            store_some(dtype, tile_row(op, tile, t), i, end - i, sums[t][(i - from) / LANES]);
}

static void unpack_tile(const HeadPacking *op, Tile tile) {
    const int64_t size = op->row.sizes[tile.part];
    for (int64_t from = 0; from < size; from += TILE_COLUMNS)
        sum_copies(op, tile, from, min64(from + TILE_COLUMNS, size));
}

static void each_tile(const HeadPacking *op, void (*move)(const HeadPacking *, Tile)) {
#pragma omp parallel for if (op->tokens * op->row.stride > PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->tokens; first += TILE_TOKENS)
        for (int part = 0; part < op->row.part_count; part++)
            for (int64_t head = 0; head < packing_heads(&op->row, part); head++)
                move(op, (Tile){part, head, first, min64(TILE_TOKENS, op->tokens - first)});
}

void VARIANT(pack_heads)(const HeadPacking *op) {
    each_tile(op, pack_tile);
}

void VARIANT(unpack_heads)(const HeadPacking *op) {
    each_tile(op, unpack_tile);
}
