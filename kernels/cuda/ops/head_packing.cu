/* Heads on their way to and from an all-to-all. An item is one pack of one head, for a few tokens,
 * which share the divisions that find its place. */
#include "kernels/cuda/common/threads.cuh"

constexpr int HEAD_ITEM_TOKENS = 8;

static __host__ __device__ int64_t part_packs(const HeadColumns *row, int part) {
    return packing_heads(row, part) * divide_up(row->sizes[part], PACK);
}

static int64_t row_packs(const HeadColumns *row) {
    int64_t packs = 0;
    for (int part = 0; part < row->part_count; part++)
        packs += part_packs(row, part);
    return packs;
}

struct HeadItem {
    int part;
    int64_t head, size, column; /* the head's size, and the pack's column in it */
    int64_t first, tokens;
    int64_t in_rows; /* where the first token's head begins */
};

static __device__ HeadItem head_item_at(const HeadPacking &op, int64_t packs, int64_t index) {
    int part = 0;
    int64_t pack = index % packs;
    for (; pack >= part_packs(&op.row, part); part++)
        pack -= part_packs(&op.row, part);
    const int64_t size = op.row.sizes[part], head_packs = divide_up(size, PACK);
    const int64_t head = pack / head_packs, first = index / packs * HEAD_ITEM_TOKENS;
    return {part,
            head,
            size,
            pack % head_packs * PACK,
            first,
            min64(HEAD_ITEM_TOKENS, op.tokens - first),
            first * op.row.stride + op.row.columns[part] + head * size};
}

template <typename T>
static __global__ void pack_heads(HeadPacking op, int64_t packs) {
    FOR_EACH_ITEM(index, divide_up(op.tokens, HEAD_ITEM_TOKENS) * packs) {
        const HeadItem item = head_item_at(op, packs, index);
        const T *rows = (const T *)op.rows + item.in_rows;
        Pack<T> values[HEAD_ITEM_TOKENS] = {};
#pragma unroll
        for (int t = 0; t < HEAD_ITEM_TOKENS; t++)
            if (t < item.tokens)
                values[t] = load(rows + t * op.row.stride, item.column, item.size);
        for (int64_t copy = 0; copy < packing_copies(&op.row, item.part); copy++) {
            const PackedPlace place = packed_place(&op, item.part, item.head, copy);
            T *packed = (T *)op.packed + place.first + item.first * place.stride;
#pragma unroll
            for (int t = 0; t < HEAD_ITEM_TOKENS; t++)
                if (t < item.tokens)
                    store(packed + t * place.stride, item.column, item.size, values[t]);
        }
    }
}

template <typename T>
static __device__ __forceinline__ void add_head_packs(const HeadItem &item, const T *rows,
                                                      int64_t stride,
                                                      float (&sums)[HEAD_ITEM_TOKENS][PACK]) {
#pragma unroll
    for (int t = 0; t < HEAD_ITEM_TOKENS; t++)
        if (t < item.tokens) {
            const Pack<T> term = load(rows + t * stride, item.column, item.size);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sums[t][i] += term[i];
        }
}

template <typename T>
static __global__ void unpack_heads(HeadPacking op, int64_t packs) {
    FOR_EACH_ITEM(index, divide_up(op.tokens, HEAD_ITEM_TOKENS) * packs) {
        const HeadItem item = head_item_at(op, packs, index);
        T *rows = (T *)op.rows + item.in_rows;
        float sums[HEAD_ITEM_TOKENS][PACK] = {};
        if (op.accumulate)
            add_head_packs(item, rows, op.row.stride, sums);
        for (int64_t copy = 0; copy < packing_copies(&op.row, item.part); copy++) {
            const PackedPlace place = packed_place(&op, item.part, item.head, copy);
            add_head_packs(item, (const T *)op.packed + place.first + item.first * place.stride,
                           place.stride, sums);
        }
#pragma unroll
        for (int t = 0; t < HEAD_ITEM_TOKENS; t++)
            if (t < item.tokens)
                store(rows + t * op.row.stride, item.column, item.size, sums[t]);
    }
}

extern "C" void launch_pack_heads(cudaStream_t stream, const HeadPacking *op) {
    auto kernel = FOR_DTYPE(op->dtype, pack_heads);
    const int64_t packs = row_packs(&op->row);
    LAUNCH_FLAT(kernel, divide_up(op->tokens, HEAD_ITEM_TOKENS) * packs, stream, *op, packs);
}

extern "C" void launch_unpack_heads(cudaStream_t stream, const HeadPacking *op) {
    auto kernel = FOR_DTYPE(op->dtype, unpack_heads);
    const int64_t packs = row_packs(&op->row);
    LAUNCH_FLAT(kernel, divide_up(op->tokens, HEAD_ITEM_TOKENS) * packs, stream, *op, packs);
}
