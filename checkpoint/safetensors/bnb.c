#include "checkpoint/safetensors/bnb.h"

#include <assert.h>
#include <float.h>
#include <math.h>

#include "base/nf4.h"
#include "base/numbers.h"

#define NF4_STATE ".quant_state.bitsandbytes__nf4"
#define FP4_STATE ".quant_state.bitsandbytes__fp4"
#define USE_ANOTHER                                                                                \
    "of bitsandbytes' formats only NF4 is supported: use the model that it was made from"

enum { READ_ELEMENTS = 1 << 13, MAX_STATE_BYTES = 4096 };

static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;

Status bnb_check_config(const json_t *quantization) {
    const char *type = "fp4"; /* transformers' default */
    bool four_bits = false, eight_bits = false;
    TRY(json_optional_boolean(quantization, "load_in_4bit", &four_bits));
    TRY(json_optional_boolean(quantization, "load_in_8bit", &eight_bits));
    if (eight_bits)
        return fail(ERROR_INPUT, "it is quantised to 8 bits (load_in_8bit), and " USE_ANOTHER);
    if (!four_bits)
        return fail(ERROR_INPUT, "it is quantised without load_in_4bit, and " USE_ANOTHER);
    TRY(json_optional_string(quantization, "bnb_4bit_quant_type", &type));
    if (strcmp(type, "nf4") != 0)
        return fail(ERROR_INPUT, "it is quantised to %.40s (bnb_4bit_quant_type), and " USE_ANOTHER,
                    type);
    return OK;
}

static bool has(const WeightFiles *files, const char *name, const char *suffix) {
    return weight_files_find(files, name, suffix).json;
}

bool bnb_is_quantized(const WeightFiles *files, const char *name) {
    return has(files, name, "") && (has(files, name, NF4_STATE) || has(files, name, FP4_STATE));
}

bool bnb_is_companion(const WeightFiles *files, const char *name) {
    static const char *const suffixes[] = {".absmax",           ".quant_map", ".nested_absmax",
                                           ".nested_quant_map", NF4_STATE,    FP4_STATE};
    for (int i = 0; i < COUNT_OF(suffixes); i++)
        if (weight_files_have_stem(files, name, suffixes[i], ""))
            return weight_files_have_stem(files, name, suffixes[i], NF4_STATE) ||
                   weight_files_have_stem(files, name, suffixes[i], FP4_STATE);
    return false;
}

/* The tensor whose parts are being looked up. */
typedef struct {
    const WeightFiles *files;
    const char *name;
} Lookup;

static Status find_part(const Lookup *lookup, const char *suffix, FileEntry *part) {
    *part = weight_files_find(lookup->files, lookup->name, suffix);
    return part->json
               ? OK
               : fail(ERROR_INPUT, "the weights lack its %s", *suffix ? suffix + 1 : "codes");
}

/* A companion that is `count` floats, or else bytes. */
static Status find_array(const Lookup *lookup, const char *suffix, bool floats, int64_t count,
                         FilePlace *place) {
    const char *dtype = floats ? "F32" : "U8";
    FileEntry part;
    TRY(find_part(lookup, suffix, &part));
    if (strcmp(part.dtype, dtype) != 0 || part.bytes != count * (floats ? 4 : 1))
        return fail(ERROR_INPUT, "its %s is %lld bytes of %.20s, and should be %lld values of %s",
                    suffix + 1, (long long)part.bytes, part.dtype, (long long)count, dtype);
    *place = part.place;
    return OK;
}

static Status read_table(const Lookup *lookup, const char *suffix, int64_t count, float *table) {
    FilePlace place;
    TRY(find_array(lookup, suffix, true, count, &place));
    return weight_files_read(lookup->files, place, 0, table, count * 4);
}

static Status parse_state(const json_t *state, bool nested, BnbTensor *tensor) {
    const char *type = "missing", *nested_type = "missing";
    TRY(json_optional_string(state, "quant_type", &type));
    if (strcmp(type, "nf4") != 0)
        return fail(ERROR_INPUT, "its quant_type is %.40s, and " USE_ANOTHER, type);
    const json_t *shape = json_object_get(state, "shape");
    int64_t rows = json_integer_value(json_array_get(shape, 0)),
            columns = json_integer_value(json_array_get(shape, 1));
    if (json_array_size(shape) != 2 || min64(rows, columns) < 1 ||
        max64(rows, columns) > INT32_MAX / 2)
        return fail(ERROR_INPUT, "its shape is not that of a matrix");
    tensor->rows = rows;
    tensor->columns = columns;
    TRY(json_need_integer(state, "blocksize", 1, INT32_MAX, &tensor->block_size));
    if (!nested)
        return OK;
    TRY(json_need_integer(state, "nested_blocksize", 1, INT32_MAX, &tensor->nested_block_size));
    TRY(json_optional_string(state, "nested_dtype", &nested_type));
    if (strcmp(nested_type, "float32") != 0)
        return fail(ERROR_INPUT, "its nested_dtype is %.20s, and should be float32", nested_type);
    double offset = NAN;
    TRY(json_optional_number(state, "nested_offset", -FLT_MAX, FLT_MAX, &offset));
    tensor->nested_offset = (float)offset;
    return isnan(offset) ? fail(ERROR_INPUT, "it has no nested_offset") : OK;
}

static Status read_state(const Lookup *lookup, BnbTensor *tensor) {
    if (has(lookup->files, lookup->name, FP4_STATE))
        return fail(ERROR_INPUT, "it is quantised to fp4, and " USE_ANOTHER);
    FileEntry part;
    TRY(find_part(lookup, NF4_STATE, &part));
    if (part.bytes > MAX_STATE_BYTES)
        return fail(ERROR_INPUT, "its quant_state is longer than %d bytes", MAX_STATE_BYTES);
    char text[MAX_STATE_BYTES + 1] = "";
    TRY(weight_files_read(lookup->files, part.place, 0, text, part.bytes));
    json_t *state = NULL;
    Status status = json_parse(text, part.bytes, &state);
    bool nested = has(lookup->files, lookup->name, ".nested_absmax") ||
                  json_present(state, "nested_blocksize");
    if (status == OK)
        status = parse_state(state, nested, tensor);
    json_decref(state);
    return error_context(status, "quant_state");
}

/* The codes are padded to a whole element of bnb_4bit_quant_storage. */
static Status find_codes(const Lookup *lookup, int64_t count, FilePlace *place) {
    static const struct {
        const char *name;
        int64_t size;
    } storages[] = {{"U8", 1}, {"I8", 1}, {"F16", 2}, {"BF16", 2}, {"F32", 4}, {"F64", 8}};
    FileEntry part;
    TRY(find_part(lookup, "", &part));
    *place = part.place;
    for (int i = 0; i < COUNT_OF(storages); i++)
        if (strcmp(part.dtype, storages[i].name) == 0 &&
            part.bytes == round_up(divide_up(count, 2), storages[i].size))
            return OK;
    return fail(ERROR_INPUT, "its %lld bytes of %.20s are not the %lld codes of its quant_state",
                (long long)part.bytes, part.dtype, (long long)count);
}

Status bnb_locate(const WeightFiles *files, const char *name, BnbTensor *tensor) {
    assert(bnb_is_quantized(files, name));
    const Lookup lookup = {files, name};
    *tensor = (BnbTensor){0};
    TRY(read_state(&lookup, tensor));
    int64_t count = tensor->rows * tensor->columns;
    TRY(find_codes(&lookup, count, &tensor->codes));

    float stored[NF4_LEVEL_COUNT];
    TRY(read_table(&lookup, ".quant_map", NF4_LEVEL_COUNT, stored));
    for (int code = 0; code < NF4_LEVEL_COUNT; code++)
        if (stored[code] != levels[code])
            return fail(ERROR_INPUT, "its quant_map is not NF4's");

    int64_t scales = divide_up(count, tensor->block_size);
    TRY(find_array(&lookup, ".absmax", !tensor->nested_block_size, scales, &tensor->scales));
    if (!tensor->nested_block_size)
        return OK;
    TRY(find_array(&lookup, ".nested_absmax", true, divide_up(scales, tensor->nested_block_size),
                   &tensor->nested_scales));
    return read_table(&lookup, ".nested_quant_map", BNB_NESTED_LEVELS, tensor->nested_levels);
}

/* Those of `count` blocks, at most READ_ELEMENTS. */
static Status read_scales(const WeightFiles *files, const BnbTensor *tensor, int64_t first,
                          int64_t count, float *scales) {
    const int64_t last = first + count - 1, shared = tensor->nested_block_size;
    if (!shared)
        return weight_files_read(files, tensor->scales, 4 * first, scales, 4 * count);
    uint8_t bytes[READ_ELEMENTS];
    float nested[READ_ELEMENTS];
    TRY(weight_files_read(files, tensor->scales, first, bytes, count));
    TRY(weight_files_read(files, tensor->nested_scales, 4 * (first / shared), nested,
                          4 * (last / shared - first / shared + 1)));
    for (int64_t i = 0; i < count; i++)
        scales[i] =
            tensor->nested_levels[bytes[i]] * nested[(first + i) / shared - first / shared] +
            tensor->nested_offset;
    return OK;
}

/* At most READ_ELEMENTS. */
static Status read_run(const WeightFiles *files, const BnbTensor *tensor, int64_t first,
                       int64_t end, float *values) {
    const int64_t size = tensor->block_size, first_block = first / size;
    const int64_t blocks = divide_up(end, size) - first_block;
    uint8_t codes[READ_ELEMENTS / 2 + 1];
    float scales[READ_ELEMENTS];
    TRY(weight_files_read(files, tensor->codes, first / 2, codes, divide_up(end, 2) - first / 2));
    TRY(read_scales(files, tensor, first_block, blocks, scales));
    for (int64_t block = 0, i = first; block < blocks; block++) {
        const float scale = scales[block];
        if (!isfinite(scale))
            return fail(ERROR_INPUT, "%s: the absmax of a quantised weight is not finite",
                        files->files[tensor->scales.file].path);
        for (int64_t stop = min64(end, (first_block + block + 1) * size); i < stop; i++) {
            const uint8_t byte = codes[(i >> 1) - (first >> 1)];
            values[i - first] = levels[i & 1 ? byte & 15 : byte >> 4] * scale;
        }
    }
    return OK;
}

Status bnb_read(const WeightFiles *files, const BnbTensor *tensor, int64_t first, int64_t count,
                float *values) {
    assert(first >= 0 && first + count <= tensor->rows * tensor->columns);
    for (int64_t done = 0; done < count; done += READ_ELEMENTS)
        TRY(read_run(files, tensor, first + done, first + min64(done + READ_ELEMENTS, count),
                     values + done));
    return OK;
}
