#include "checkpoint/sharded/compressed_reader.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/operations/compress.h"

static Region all_of(Box box) {
    return (Region){box, 0, box.rows * box.columns};
}

/* The masters of a box, in the run's precision. */
static Status read_rounded(Checkpoint *checkpoint, int thread, int tensor, Box box, float *values) {
    const Region region = all_of(box);
    const DType dtype = checkpoint->compressed.dtype;
    TRY(checkpoint_read(checkpoint, thread, tensor, MASTER_SLOT, &region, values));
    for (int64_t i = 0; dtype != DTYPE_F32 && i < region.count; i++)
        values[i] = dtype_round(dtype, values[i]);
    return OK;
}

/* NaN is left out, since it is never the larger. */
static float scale_of(const SavedCompression *saved, const float *group, int64_t count) {
    float amax = 0;
    for (int64_t i = 0; i < count; i++)
        amax = fabsf(group[i]) > amax ? fabsf(group[i]) : amax;
    return quantize_scale(saved->dtype, saved->compression.weight_bits, amax);
}

/* `count` is whole groups. */
static void round_to_levels(const SavedCompression *saved, int64_t group, int64_t count,
                            float *values) {
    const int bits = saved->compression.weight_bits;
    for (int64_t first = 0; first < count; first += group) {
        const float scale = scale_of(saved, values + first, group);
        for (int64_t i = first; i < first + group; i++)
            values[i] = dtype_round(saved->dtype, quantize_code(bits, scale, values[i]) * scale);
    }
}

/* Copies what the dense box `cover` has of the region. If `masked`, `values` holds the mask. */
static void take_from_cover(Box cover, const float *covered, const Region *region, bool masked,
                            float *values) {
    const Box *box = &region->box;
    for (int64_t row = 0; row < cover.rows; row++) {
        const float *from = covered + row * cover.columns + box->column - cover.column;
        const int64_t start = (cover.row + row - box->row) * box->columns - region->first;
        for (int64_t i = max64(start, 0); i < min64(start + box->columns, region->count); i++)
            values[i] = masked && values[i] == 0 ? 0 : from[i - start];
    }
}

/* The region's box is widened to whole groups, and read many rows at a time. A state's chunk, with
 * the two rows that it cuts, takes one read of each slot, so the cursor keeps the frames of both.
 */
static Status read_changed(Checkpoint *checkpoint, int thread, int tensor, const Region *region,
                           float *values) {
    const Compression *compression = &checkpoint->compressed.compression;
    const Box *box = &region->box;
    const bool masked = compression_prunes(compression);
    const int64_t columns = checkpoint->table.tensors[tensor].columns,
                  group = compression->weight_bits ? compression_group(compression, columns) : 1;
    const int64_t end = box->row + divide_up(region->first + region->count, box->columns);
    Box cover = {.row = box->row + region->first / box->columns,
                 .column = box->column / group * group};
    cover.columns = round_up(box->column + box->columns, group) - cover.column;
    const int64_t most = min64(STATE_CHUNK / cover.columns + 2, end - cover.row);

    if (masked)
        TRY(checkpoint_read(checkpoint, thread, tensor, MASK_SLOT, region, values));
    Status status = OK;
    float *covered = NEW(float, most *cover.columns);
    for (; cover.row < end; cover.row += cover.rows) {
        cover.rows = min64(most, end - cover.row);
        TRY_OR_DONE(read_rounded(checkpoint, thread, tensor, cover, covered));
        if (compression->weight_bits)
            round_to_levels(&checkpoint->compressed, group, cover.rows * cover.columns, covered);
        take_from_cover(cover, covered, region, masked, values);
    }
done:
    free(covered);
    return status;
}

Status checkpoint_read_compressed(Checkpoint *checkpoint, int thread, int tensor,
                                  const Region *region, float *values) {
    const TensorTable *table = &checkpoint->table;
    return compression_changes_weights(&checkpoint->compressed.compression) &&
                   is_compressible(table, &table->tensors[tensor])
               ? read_changed(checkpoint, thread, tensor, region, values)
               : checkpoint_read(checkpoint, thread, tensor, MASTER_SLOT, region, values);
}

static Status prune_codes(Checkpoint *checkpoint, int tensor, Box box, float *codes) {
    const Region region = all_of(box);
    float *mask = NEW(float, region.count);
    Status status = checkpoint_read(checkpoint, 0, tensor, MASK_SLOT, &region, mask);
    for (int64_t i = 0; i < region.count; i++)
        codes[i] = mask[i] == 0 ? 0 : codes[i];
    free(mask);
    return status;
}

Status checkpoint_read_codes(void *context, int tensor, int64_t row, int64_t rows, float *codes) {
    Checkpoint *checkpoint = context;
    const Compression *compression = &checkpoint->compressed.compression;
    const Box box = {row, 0, rows, checkpoint->table.tensors[tensor].columns};
    const int64_t group = compression_group(compression, box.columns);
    TRY(read_rounded(checkpoint, 0, tensor, box, codes));
    for (int64_t first = 0; first < rows * box.columns; first += group) {
        const float scale = scale_of(&checkpoint->compressed, codes + first, group);
        for (int64_t i = first; i < first + group; i++)
            codes[i] = quantize_code(compression->weight_bits, scale, codes[i]);
    }
    return compression_prunes(compression) ? prune_codes(checkpoint, tensor, box, codes) : OK;
}

Status checkpoint_read_scales(void *context, int tensor, int64_t row, int64_t rows, float *scales) {
    Checkpoint *checkpoint = context;
    const Box box = {row, 0, rows, checkpoint->table.tensors[tensor].columns};
    const int64_t group = compression_group(&checkpoint->compressed.compression, box.columns);
    TRY(read_rounded(checkpoint, 0, tensor, box, scales));
    for (int64_t i = 0; i < rows * box.columns / group; i++)
        scales[i] = scale_of(&checkpoint->compressed, scales + i * group, group);
    return OK;
}
