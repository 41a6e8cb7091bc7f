#include "checkpoint/safetensors/packed.h"

#include <math.h>

#include "base/path.h"

#define WEIGHT ".weight"

enum { READ_ELEMENTS = 1 << 13, WORD_BYTES = 4 };

/* Words are little-endian, so a row is also bytes that are filled from their lowest bits up. */
static int64_t codes_per_byte(const PackedScheme *scheme) {
    return scheme->layout == PACKED_IN_WORDS ? 8 / scheme->bits : 1;
}

static int64_t group_of(const PackedScheme *scheme, int64_t columns) {
    return scheme->group ? scheme->group : columns;
}

int64_t packed_row_bytes(const PackedScheme *scheme, int64_t columns) {
    return scheme->layout == PACKED_IN_WORDS
               ? round_up(divide_up(columns, codes_per_byte(scheme)), WORD_BYTES)
               : columns;
}

FileForm packed_codes_form(const PackedScheme *scheme, int64_t rows, int64_t columns) {
    if (scheme->layout == PACKED_IN_BYTES)
        return (FileForm){"I8", 1, {2, {rows, columns}}};
    const int64_t words = packed_row_bytes(scheme, columns) / WORD_BYTES;
    return (FileForm){"I32", WORD_BYTES, {2, {rows, words}}};
}

FileShape packed_scales_shape(const PackedScheme *scheme, int64_t rows, int64_t columns) {
    return (FileShape){2, {rows, columns / group_of(scheme, columns)}};
}

void packed_encode_row(const PackedScheme *scheme, const float *codes, int64_t columns,
                       uint8_t *row) {
    const int offset = scheme->layout == PACKED_IN_WORDS ? 1 << (scheme->bits - 1) : 0;
    const bool halves = codes_per_byte(scheme) == 2;
    memset(row, 0, (size_t)packed_row_bytes(scheme, columns));
    for (int64_t i = 0; i < columns; i++) {
        const uint8_t stored = (uint8_t)((int)codes[i] + offset);
        row[i >> halves] |= (uint8_t)(stored << 4 * (i & halves));
    }
}

/* `index` counts from the start of `bytes`. */
static int decode(const PackedScheme *scheme, const uint8_t *bytes, int64_t index) {
    if (scheme->layout == PACKED_IN_BYTES)
        return (bytes[index] ^ 128) - 128;
    return scheme->bits == 8 ? bytes[index] - 128 : (bytes[index >> 1] >> 4 * (index & 1) & 15) - 8;
}

bool packed_is_codes(const WeightFiles *files, const PackedScheme *scheme, const char *name) {
    if (scheme->layout == PACKED_IN_WORDS)
        return path_has_suffix(name, WEIGHT PACKED_CODES);
    return path_has_suffix(name, WEIGHT) &&
           (weight_files_find(files, name, PACKED_SCALES).json ||
            strcmp(weight_files_find(files, name, "").dtype, "I8") == 0);
}

bool packed_is_companion(const WeightFiles *files, const PackedScheme *scheme, const char *name) {
    if (scheme->layout == PACKED_IN_BYTES)
        return weight_files_have_stem(files, name, WEIGHT PACKED_SCALES, WEIGHT);
    return weight_files_have_stem(files, name, WEIGHT PACKED_SCALES, WEIGHT PACKED_CODES) ||
           weight_files_have_stem(files, name, WEIGHT PACKED_SHAPE, WEIGHT PACKED_CODES);
}

static Status find_part(const WeightFiles *files, const char *name, const char *suffix,
                        FileEntry *entry) {
    *entry = weight_files_find(files, name, suffix);
    return entry->json ? OK : fail(ERROR_INPUT, "the weights lack %.200s%s", name, suffix);
}

/* Some writers narrow the two sizes to 32 bits. */
static Status read_shape(const WeightFiles *files, const FileEntry *entry, FileShape *shape) {
    FileForm form = PACKED_SHAPE_FORM;
    if (strcmp(entry->dtype, "I32") == 0)
        form = (FileForm){"I32", sizeof(int32_t), form.shape};
    TRY(file_entry_check(entry, form.dtype, form.shape));
    *shape = (FileShape){.count = 2};
    for (int i = 0; i < shape->count; i++) {
        TRY(weight_files_read(files, entry->place, (int64_t)i * form.element_bytes,
                              &shape->sizes[i], form.element_bytes));
        if (shape->sizes[i] < 1 || shape->sizes[i] > INT32_MAX / 2)
            return fail(ERROR_INPUT, "it is not the shape of a matrix");
    }
    return OK;
}

static Status find_shape(const WeightFiles *files, const PackedScheme *scheme, const char *name,
                         FileShape *shape) {
    FileEntry entry;
    if (scheme->layout == PACKED_IN_WORDS) {
        TRY(find_part(files, name, PACKED_SHAPE, &entry));
        return error_context(read_shape(files, &entry, shape), "%.200s" PACKED_SHAPE, name);
    }
    TRY(safetensors_shape(weight_files_find(files, name, "").json, shape));
    return shape->count == 2 ? OK : fail(ERROR_INPUT, "it is quantised, and is no matrix");
}

Status packed_locate(const WeightFiles *files, const PackedScheme *scheme, const char *name,
                     PackedTensor *tensor, FileShape *shape) {
    FileEntry codes, scales;
    TRY(find_shape(files, scheme, name, shape));
    const int64_t rows = shape->sizes[0], columns = shape->sizes[1];
    const FileForm form = packed_codes_form(scheme, rows, columns);
    TRY(find_part(files, name, packed_codes_suffix(scheme), &codes));
    TRY(error_context(file_entry_check(&codes, form.dtype, form.shape),
                      "as %d-bit codes of [%lld, %lld]", scheme->bits, (long long)rows,
                      (long long)columns));
    if (columns % group_of(scheme, columns) != 0)
        return fail(ERROR_INPUT, "a group_size of %lld does not divide its %lld columns",
                    (long long)scheme->group, (long long)columns);
    TRY(find_part(files, name, PACKED_SCALES, &scales));
    *tensor = (PackedTensor){
        .scheme = *scheme, .columns = columns, .codes = codes.place, .scales = scales.place};
    return error_context(safetensors_check(scales.json, packed_scales_shape(scheme, rows, columns),
                                           &tensor->scale_dtype),
                         "%.200s" PACKED_SCALES, name);
}

/* At most READ_ELEMENTS, of one row. */
static Status read_run(const WeightFiles *files, const PackedTensor *tensor, int64_t first,
                       int64_t count, float *values) {
    const PackedScheme *scheme = &tensor->scheme;
    const DType dtype = tensor->scale_dtype;
    const int64_t row = first / tensor->columns, column = first % tensor->columns;
    const int64_t group = group_of(scheme, tensor->columns), first_group = first / group,
                  groups = divide_up(first + count, group) - first_group;
    const int64_t per_byte = codes_per_byte(scheme), lead = column % per_byte;
    uint8_t codes[READ_ELEMENTS];
    float scales[READ_ELEMENTS];
    TRY(weight_files_read(files, tensor->codes,
                          row * packed_row_bytes(scheme, tensor->columns) + column / per_byte,
                          codes, divide_up(lead + count, per_byte)));
    TRY(weight_files_read(files, tensor->scales, first_group * dtype_size(dtype), scales,
                          groups * dtype_size(dtype)));
    for (int64_t at = 0, i = 0; at < groups; at++) {
        float scale;
        dtype_to_floats(&scale, dtype, dtype_at(dtype, scales, at), 1);
        if (!isfinite(scale))
            return fail(ERROR_INPUT, "%s: a scale of a quantised weight is not finite",
                        files->files[tensor->scales.file].path);
        for (const int64_t end = min64(count, (first_group + at + 1) * group - first); i < end; i++)
            values[i] = dtype_round(dtype, (float)decode(scheme, codes, lead + i) * scale);
    }
    return OK;
}

Status packed_read(const WeightFiles *files, const PackedTensor *tensor, int64_t first,
                   int64_t count, float *values) {
    for (int64_t done = 0, part; done < count; done += part) {
        part = min64(min64(count - done, READ_ELEMENTS),
                     tensor->columns - (first + done) % tensor->columns);
        TRY(read_run(files, tensor, first + done, part, values + done));
    }
    return OK;
}
