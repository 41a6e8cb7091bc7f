#include "checkpoint/safetensors/quantized.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "checkpoint/safetensors/packed_config.h"

#define USE_ANOTHER "use the model that it was made from"

static Status read_fp8(const json_t *settings, BlockSize *block) {
    const char *scheme = "dynamic";
    TRY(json_optional_string(settings, "activation_scheme", &scheme));
    if (strcmp(scheme, "dynamic") != 0)
        return fail(ERROR_INPUT,
                    "it is quantised with an activation_scheme of %.40s, and only dynamic is "
                    "supported: " USE_ANOTHER,
                    scheme);
    const json_t *sizes = json_object_get(settings, "weight_block_size");
    *block = sizes ? (BlockSize){json_integer_value(json_array_get(sizes, 0)),
                                 json_integer_value(json_array_get(sizes, 1))}
                   : (BlockSize){128, 128};
    if ((sizes && json_array_size(sizes) != 2) || min64(block->rows, block->columns) < 1 ||
        max64(block->rows, block->columns) > INT32_MAX)
        return fail(ERROR_INPUT, "it is quantised to FP8, which is supported only with a "
                                 "weight_block_size of two sizes: " USE_ANOTHER);
    return OK;
}

static Status read_settings(const json_t *settings, Quantization *quantization) {
    const char *method = "bitsandbytes"; /* whose early files name none */
    if (!json_is_object(settings))
        return fail(ERROR_INPUT, "its " QUANTIZATION_KEY " is not an object");
    TRY(json_optional_string(settings, "quant_method", &method));
    *quantization = (Quantization){0};
    quantization->format = strcmp(method, "bitsandbytes") == 0  ? QUANTIZED_NF4
                           : strcmp(method, "mxfp4") == 0       ? QUANTIZED_MXFP4
                           : strcmp(method, "fp8") == 0         ? QUANTIZED_FP8
                           : strcmp(method, PACKED_METHOD) == 0 ? QUANTIZED_PACKED
                                                                : QUANTIZED_NOT;
    switch (quantization->format) {
    case QUANTIZED_NF4: return bnb_check_config(settings);
    case QUANTIZED_MXFP4: return OK;
    case QUANTIZED_FP8: return read_fp8(settings, &quantization->block);
    case QUANTIZED_PACKED:
        return error_context(packed_config_read(settings, &quantization->packed),
                             "it is quantised with " PACKED_METHOD
                             " in a way that is not read, so " USE_ANOTHER);
    default:
        return fail(
            ERROR_INPUT,
            "it is quantised with %.40s, and only bitsandbytes' NF4, mxfp4, fp8 and " PACKED_METHOD
            " are "
            "supported: " USE_ANOTHER,
            method);
    }
}

Status quantization_take(json_t *config, Quantization *quantization) {
    json_t *places[] = {json_object_get(config, "text_config"), config};
    *quantization = (Quantization){0};
    for (int i = 0; i < COUNT_OF(places); i++) {
        if (json_present(places[i], QUANTIZATION_KEY))
            TRY(read_settings(json_present(places[i], QUANTIZATION_KEY), quantization));
        json_object_del(places[i], QUANTIZATION_KEY);
    }
    return OK;
}

static bool is_mxfp4(const Quantization *quantization, const char *name) {
    return quantization->format == QUANTIZED_MXFP4 && path_has_suffix(name, MXFP4_CODES);
}

bool quantized_is_companion(const WeightFiles *files, const Quantization *quantization,
                            const char *name) {
    switch (quantization->format) {
    case QUANTIZED_MXFP4: return weight_files_have_stem(files, name, MXFP4_SCALES, MXFP4_CODES);
    case QUANTIZED_FP8: return weight_files_have_stem(files, name, FP8_SCALES, "");
    case QUANTIZED_PACKED: return packed_is_companion(files, &quantization->packed, name);
    default: return bnb_is_companion(files, name);
    }
}

Path quantized_plain_name(const Quantization *quantization, const char *name) {
    size_t cut = is_mxfp4(quantization, name) ? strlen(MXFP4_CODES) : 0;
    if (quantization->format == QUANTIZED_PACKED && path_has_suffix(name, ".weight" PACKED_CODES))
        cut = strlen(packed_codes_suffix(&quantization->packed));
    return path_format("%.*s", (int)(strlen(name) - cut), name);
}

static QuantizedFormat format_of(const WeightFiles *files, const Quantization *quantization,
                                 const char *name) {
    if (is_mxfp4(quantization, name))
        return QUANTIZED_MXFP4;
    if (quantization->format == QUANTIZED_FP8 &&
        (weight_files_find(files, name, FP8_SCALES).json ||
         starts_with(weight_files_find(files, name, "").dtype, "F8")))
        return QUANTIZED_FP8;
    if (quantization->format == QUANTIZED_PACKED &&
        packed_is_codes(files, &quantization->packed, name))
        return QUANTIZED_PACKED;
    return bnb_is_quantized(files, name) ? QUANTIZED_NF4 : QUANTIZED_NOT;
}

Status quantized_locate(const WeightFiles *files, const Quantization *quantization,
                        const char *name, Quantized **tensor) {
    QuantizedFormat format = format_of(files, quantization, name);
    Quantized *found = *tensor = format == QUANTIZED_NOT ? NULL : NEW(Quantized, 1);
    if (!found)
        return OK;
    found->format = format;
    if (format == QUANTIZED_FP8)
        return fp8_locate(files, name, quantization->block, &found->scaled, &found->shape);
    if (format == QUANTIZED_MXFP4)
        return mxfp4_locate(files, quantized_plain_name(quantization, name).text, &found->scaled,
                            &found->shape);
    if (format == QUANTIZED_PACKED)
        return packed_locate(files, &quantization->packed,
                             quantized_plain_name(quantization, name).text, &found->packed,
                             &found->shape);
    TRY(bnb_locate(files, name, &found->nf4));
    found->shape = (FileShape){2, {found->nf4.rows, found->nf4.columns}};
    return OK;
}

Status quantized_read(const WeightFiles *files, const Quantized *tensor, int64_t first,
                      int64_t count, float *values) {
    switch (tensor->format) {
    case QUANTIZED_NF4: return bnb_read(files, &tensor->nf4, first, count, values);
    case QUANTIZED_PACKED: return packed_read(files, &tensor->packed, first, count, values);
    default: return block_scaled_read(files, &tensor->scaled, first, count, values);
    }
}

static bool may_lie_in(const Quantized *tensor, int file) {
    switch (tensor->format) {
    case QUANTIZED_NF4: return true;
    case QUANTIZED_PACKED:
        return file == tensor->packed.codes.file || file == tensor->packed.scales.file;
    default: return file == tensor->scaled.codes.file || file == tensor->scaled.scales.file;
    }
}

Status quantized_check_unchanged(const WeightFiles *files, const Quantized *tensor) {
    for (int file = 0; file < files->count; file++)
        if (may_lie_in(tensor, file))
            TRY(file_check_unchanged(&files->files[file]));
    return OK;
}
