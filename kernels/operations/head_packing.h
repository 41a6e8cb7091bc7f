/* Sorting each token's heads by the rank that takes them, on either side of an all-to-all.
 * operations.h has the conventions. */
#pragma once

#include "kernels/operations/operations.h"

/* How ranks divide query heads that share key/value heads (GQA).
 *
 * The query heads of each KV head are cut into bundles of `bundle`, each with its own copy of that
 * KV head, and the ranks take `rank_bundles` of those each, in order, for as long as there are any.
 * A KV head's last bundle may be short only if a rank takes one. So every rank has regular GQA, and
 * none has more of either kind of head than the first. */
typedef struct {
    int64_t heads, kv_heads;
    int64_t bundle, rank_bundles;
} HeadSplit;

HOST_DEVICE int64_t head_split_group(const HeadSplit *split) {
    return split->heads / split->kv_heads;
}

/* Of each KV head. */
HOST_DEVICE int64_t head_split_copies(const HeadSplit *split) {
    return divide_up(head_split_group(split), split->bundle);
}

/* Neighbouring query heads, and the bundles that they make up. Both counts may be 0. */
typedef struct {
    int64_t first_head, heads;
    int64_t first_bundle, bundles;
} HeadShare;

/* Of the ranks from `first` to below `end`. */
HOST_DEVICE HeadShare head_split_share(const HeadSplit *split, int64_t first, int64_t end) {
    const int64_t group = head_split_group(split), copies = head_split_copies(split);
    const int64_t from = min64(first * split->rank_bundles, split->kv_heads * copies);
    const int64_t to = min64(end * split->rank_bundles, split->kv_heads * copies);
    const int64_t first_head = from / copies * group + from % copies * split->bundle;
    const int64_t end_head = to / copies * group + to % copies * split->bundle;
    HeadShare share = {first_head, end_head - first_head, from, to - from};
    return share;
}

enum { MAX_HEAD_PARTS = 5 };

/* A token's row. Each part begins at its column, and has so many elements of each query head, or of
 * each KV head. A rank's packed row has its share of each part in turn, with no gaps.
 *
 * The parts are no array of structs, after which GCC 12's __builtin_clear_padding clears the wrong
 * bytes, and graphs depend on that. */
typedef struct {
    HeadSplit split;
    int64_t stride;
    int part_count;
    int64_t columns[MAX_HEAD_PARTS], sizes[MAX_HEAD_PARTS];
    bool by_kv_head[MAX_HEAD_PARTS];
} HeadColumns;

/* The elements that a share has of the parts before `end`. */
HOST_DEVICE int64_t packed_columns(const HeadColumns *row, HeadShare share, int end) {
    int64_t columns = 0;
    for (int i = 0; i < end; i++)
        columns += row->sizes[i] * (row->by_kv_head[i] ? share.bundles : share.heads);
    return columns;
}

HOST_DEVICE int64_t packed_width(const HeadColumns *row, HeadShare share) {
    return packed_columns(row, share, row->part_count);
}

/* pack_heads writes `packed`. unpack_heads is its transpose: each head of `rows` = or += the sum of
 * its copies, in their order. Columns that belong to no part are left alone. */
typedef struct {
    DType dtype;
    int64_t tokens;
    HeadColumns row;
    void *rows;      /* [tokens, stride] */
    void *packed;    /* [tokens, its packed width] for each rank in turn */
    bool accumulate; /* for unpack_heads only */
} HeadPacking;

HOST_DEVICE int64_t packing_heads(const HeadColumns *row, int part) {
    return row->by_kv_head[part] ? row->split.kv_heads : row->split.heads;
}

HOST_DEVICE int64_t packing_copies(const HeadColumns *row, int part) {
    return row->by_kv_head[part] ? head_split_copies(&row->split) : 1;
}

/* Where a copy of a head lies in `packed`: for the first token, and from one token to the next. */
typedef struct {
    int64_t first, stride;
} PackedPlace;

HOST_DEVICE PackedPlace packed_place(const HeadPacking *op, int part, int64_t head, int64_t copy) {
    const HeadColumns *row = &op->row;
    const HeadSplit *split = &row->split;
    const bool by_kv_head = row->by_kv_head[part];
    const int64_t group = head_split_group(split), copies = head_split_copies(split);
    const int64_t bundle =
        by_kv_head ? head * copies + copy : head / group * copies + head % group / split->bundle;
    const int64_t rank = bundle / split->rank_bundles;
    const HeadShare share = head_split_share(split, rank, rank + 1);
    const HeadShare before = {0, share.first_head, 0, share.first_bundle};
    const int64_t within = by_kv_head ? bundle - share.first_bundle : head - share.first_head;
    PackedPlace place = {op->tokens * packed_width(row, before) + packed_columns(row, share, part) +
                             within * row->sizes[part],
                         packed_width(row, share)};
    return place;
}
