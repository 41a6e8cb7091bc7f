#include "checkpoint/sharded/manifest_compression.h"

#include <stdlib.h>
#include <xxhash.h>

#include "checkpoint/sharded/format.h"
#include "kernels/operations/compress.h"

void manifest_compression_describe(const SavedCompression *saved, json_t *description) {
    const Compression *compression = &saved->compression;
    json_object_set_new(
        description, COMPRESSION_KEY,
        !compression_is_any(compression)
            ? json_object()
            : json_pack("{s:i, s:I, s:i, s:f, s:b, s:s}", "weight_bits", compression->weight_bits,
                        "group", (json_int_t)compression->group, "activation_bits",
                        compression->activation_bits, "pruned_share", compression->pruned_share,
                        "two_of_four", compression->two_of_four, "dtype",
                        dtype_name(saved->dtype)));
}

static Status read_bits(const json_t *entry, const char *key, int *bits) {
    int64_t value = 0;
    TRY(json_optional_integer(entry, key, 0, QUANTIZE_MAX_BITS, &value));
    *bits = (int)value;
    return OK;
}

static Status read_dtype(const json_t *entry, DType *dtype) {
    const char *name = dtype_name(DTYPE_F32);
    TRY(json_optional_string(entry, "dtype", &name));
    for (*dtype = DTYPE_F32; *dtype <= DTYPE_F16; ++*dtype)
        if (strcmp(name, dtype_name(*dtype)) == 0)
            return OK;
    return fail(ERROR_INPUT, "its dtype is not fp32, bf16 or fp16");
}

Status manifest_compression_read(const json_t *manifest, const TensorTable *table,
                                 SavedCompression *saved) {
    const json_t *entry = json_present(manifest, COMPRESSION_KEY);
    Compression *compression = &saved->compression;
    *saved = (SavedCompression){0};
    if (!entry)
        return OK;
    TRY(read_bits(entry, "weight_bits", &compression->weight_bits));
    TRY(read_bits(entry, "activation_bits", &compression->activation_bits));
    TRY(json_optional_integer(entry, "group", 0, INT32_MAX, &compression->group));
    TRY(json_optional_number(entry, "pruned_share", 0, 1, &compression->pruned_share));
    TRY(json_optional_boolean(entry, "two_of_four", &compression->two_of_four));
    if (compression_changes_weights(compression) &&
        (json_present(manifest, BASE_KEY) || json_present(manifest, ADAPTER_KEY)))
        return fail(ERROR_INPUT, "only a checkpoint of a whole model can have compressed weights");
    const Tensor *uneven = tensor_table_find_undivided(table, max64(compression->group, 1));
    if (uneven)
        return fail(ERROR_INPUT, "its group does not divide the rows of %s", uneven->name);
    return read_dtype(entry, &saved->dtype);
}

uint64_t manifest_compression_mix(const json_t *manifest, uint64_t checksum) {
    const json_t *entry = json_object_get(manifest, COMPRESSION_KEY);
    if (json_object_size(entry) == 0)
        return checksum;
    char *text = json_print(entry);
    checksum = XXH3_64bits_withSeed(text, strlen(text), checksum);
    free(text);
    return checksum;
}
