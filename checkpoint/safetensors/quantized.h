/* Quantised weights, whatever their format, as the numbers that they stand for. */
#pragma once

#include "checkpoint/safetensors/block_scaled.h"
#include "checkpoint/safetensors/bnb.h"
#include "checkpoint/safetensors/packed.h"

#define QUANTIZATION_KEY "quantization_config"

typedef enum {
    QUANTIZED_NOT,
    QUANTIZED_NF4,
    QUANTIZED_MXFP4,
    QUANTIZED_FP8,
    QUANTIZED_PACKED,
} QuantizedFormat;

/* What a config.json says of its weights. */
typedef struct {
    QuantizedFormat format;
    BlockSize block;     /* of FP8 */
    PackedScheme packed; /* zeroed in the other formats */
} Quantization;

/* Reads a config.json's quantization_config and removes it, since what is read is plain numbers.
 * Refuses other formats by name. */
Status quantization_take(json_t *config, Quantization *quantization);

/* It owns nothing. */
typedef struct {
    QuantizedFormat format;
    FileShape shape;
    union {
        BnbTensor nf4;
        BlockScaled scaled;
        PackedTensor packed;
    };
} Quantized;

/* NF4 and MXFP4 hold [out, in], even where the plain tensor would be transposed. */
static inline bool quantized_is_turned_back(const Quantized *tensor) {
    return tensor && (tensor->format == QUANTIZED_NF4 || tensor->format == QUANTIZED_MXFP4);
}

/* Whether a file's tensor is the scales or the like of another that is there. */
bool quantized_is_companion(const WeightFiles *files, const Quantization *quantization,
                            const char *name);
/* The name that any other would have if it were not quantised. */
Path quantized_plain_name(const Quantization *quantization, const char *name);
/* Gives NULL for a tensor that is not quantised. The caller frees it even if this fails. */
Status quantized_locate(const WeightFiles *files, const Quantization *quantization,
                        const char *name, Quantized **tensor);

/* Reads `count` elements of the flattened tensor, from any thread. */
Status quantized_read(const WeightFiles *files, const Quantized *tensor, int64_t first,
                      int64_t count, float *values);
/* As file_check_unchanged(), for each file that has a part of it. */
Status quantized_check_unchanged(const WeightFiles *files, const Quantized *tensor);
