#include "checkpoint/safetensors/block_scaled.h"

#include <math.h>

#include "base/fp8.h"

enum { READ_ELEMENTS = 1 << 13, MXFP4_BLOCK = 32 };

Status mxfp4_locate(const WeightFiles *files, const char *name, BlockScaled *tensor,
                    FileShape *shape) {
    FileEntry codes = weight_files_find(files, name, MXFP4_CODES),
              scales = weight_files_find(files, name, MXFP4_SCALES);
    TRY(safetensors_shape(codes.json, shape));
    if (shape->count < 3)
        return fail(ERROR_INPUT, "its shape is not that of MXFP4's blocks");
    shape->sizes[shape->count - 1] = MXFP4_BLOCK / 2;
    TRY(file_entry_check(&codes, "U8", *shape));
    shape->count--;
    if (!scales.json)
        return fail(ERROR_INPUT, "the weights lack %.200s" MXFP4_SCALES, name);
    TRY(error_context(file_entry_check(&scales, "U8", *shape), "%.200s" MXFP4_SCALES, name));
    int64_t *sizes = shape->sizes + shape->count - 2;
    sizes[1] *= MXFP4_BLOCK;
    *tensor = (BlockScaled){.is_mxfp4 = true,
                            .rows = sizes[0],
                            .columns = sizes[1],
                            .block = {1, MXFP4_BLOCK},
                            .codes = codes.place,
                            .scales = scales.place};
    return OK;
}

Status fp8_locate(const WeightFiles *files, const char *name, BlockSize block, BlockScaled *tensor,
                  FileShape *shape) {
    FileEntry codes = weight_files_find(files, name, ""),
              scales = weight_files_find(files, name, FP8_SCALES);
    TRY(safetensors_shape(codes.json, shape));
    if (shape->count < 2)
        return fail(ERROR_INPUT, "it is in FP8, and is no matrix");
    TRY(file_entry_check(&codes, "F8_E4M3", *shape));
    if (!scales.json)
        return fail(ERROR_INPUT, "the weights lack %.200s" FP8_SCALES, name);
    FileShape grid = *shape;
    int64_t *sizes = grid.sizes + grid.count - 2;
    *tensor = (BlockScaled){.rows = sizes[0],
                            .columns = sizes[1],
                            .block = block,
                            .codes = codes.place,
                            .scales = scales.place};
    sizes[0] = divide_up(sizes[0], block.rows);
    sizes[1] = divide_up(sizes[1], block.columns);
    return error_context(safetensors_check(scales.json, grid, &tensor->scale_dtype),
                         "%.200s" FP8_SCALES ", with a weight_block_size of [%lld, %lld]", name,
                         (long long)block.rows, (long long)block.columns);
}

static float e2m1_value(uint8_t code) {
    static const float levels[] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                   -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    return levels[code & 15];
}

/* At most READ_ELEMENTS. */
static Status read_scales(const WeightFiles *files, const BlockScaled *tensor, int64_t first,
                          int64_t count, float *scales) {
    uint8_t raw[4 * READ_ELEMENTS];
    int64_t size = tensor->is_mxfp4 ? 1 : dtype_size(tensor->scale_dtype);
    TRY(weight_files_read(files, tensor->scales, first * size, raw, count * size));
    if (!tensor->is_mxfp4)
        dtype_to_floats(scales, tensor->scale_dtype, raw, count);
    for (int64_t i = 0; i < count; i++) {
        if (tensor->is_mxfp4)
            scales[i] = ldexpf(1, raw[i] - 127);
        if (!isfinite(scales[i]))
            return fail(ERROR_INPUT, "%s: a scale of a quantised weight is not finite",
                        files->files[tensor->scales.file].path);
    }
    return OK;
}

/* At most READ_ELEMENTS, of one row. */
static Status read_run(const WeightFiles *files, const BlockScaled *tensor, int64_t first,
                       int64_t count, float *values) {
    const BlockSize block = tensor->block;
    int64_t row = first / tensor->columns, column = first % tensor->columns;
    int64_t scale_row =
        row / tensor->rows * divide_up(tensor->rows, block.rows) + row % tensor->rows / block.rows;
    int64_t first_block = column / block.columns,
            blocks = divide_up(column + count, block.columns) - first_block;
    int64_t per_byte = tensor->is_mxfp4 ? 2 : 1, lead = first % per_byte;
    uint8_t codes[READ_ELEMENTS];
    float scales[READ_ELEMENTS];
    TRY(weight_files_read(files, tensor->codes, first / per_byte, codes,
                          divide_up(lead + count, per_byte)));
    TRY(read_scales(files, tensor,
                    scale_row * divide_up(tensor->columns, block.columns) + first_block, blocks,
                    scales));
    for (int64_t at = 0, i = 0; at < blocks; at++) {
        const float scale = scales[at];
        const int64_t end = min64(count, (first_block + at + 1) * block.columns - column);
        for (; i < end; i++)
            values[i] = scale * (tensor->is_mxfp4
                                     ? e2m1_value(codes[(lead + i) >> 1] >> ((lead + i) & 1) * 4)
                                     : fp8_to_float(DTYPE_E4M3, codes[i]));
    }
    return OK;
}

Status block_scaled_read(const WeightFiles *files, const BlockScaled *tensor, int64_t first,
                         int64_t count, float *values) {
    for (int64_t done = 0, part; done < count; done += part) {
        part = min64(min64(count - done, READ_ELEMENTS),
                     tensor->columns - (first + done) % tensor->columns);
        TRY(read_run(files, tensor, first + done, part, values + done));
    }
    return OK;
}
