/* The NF4 weights of a folder that bitsandbytes quantised.
 *
 * `X.weight` holds the codes of the flattened tensor, under any dtype and shape. Its companions,
 * `X.weight.absmax` and so on, hold the scales and the true shape, and may lie in other files. */
#pragma once

#include "checkpoint/safetensors/weight_files.h"

/* Of bitsandbytes' quantization_config: accepts NF4, and refuses the rest by name. */
Status bnb_check_config(const json_t *quantization);

bool bnb_is_quantized(const WeightFiles *files, const char *name);
/* Whether the name is a companion's, of a quantised tensor that is there. */
bool bnb_is_companion(const WeightFiles *files, const char *name);

enum { BNB_NESTED_LEVELS = 256 };

/* It owns nothing. */
typedef struct {
    /* As transformers holds it in memory, but a Conv1D's is transposed, to [outputs, inputs]. */
    int64_t rows, columns;
    int64_t block_size; /* elements that share a scale */
    FilePlace codes, scales;
    /* With double quantisation a scale is a byte, and stands for
     * nested_levels[byte] · its nested scale + nested_offset. */
    int64_t nested_block_size; /* scales that share a nested scale; 0 without */
    FilePlace nested_scales;
    float nested_offset, nested_levels[BNB_NESTED_LEVELS];
} BnbTensor;

/* Of a name that bnb_is_quantized(). Checks that all its parts are there, and fit its shape. */
Status bnb_locate(const WeightFiles *files, const char *name, BnbTensor *tensor);

/* Reads `count` elements of the flattened tensor, from any thread. nf4_quantize() keeps these
 * values where its blocks are the file's, that is with a block_size of NF4_BLOCK; otherwise it
 * rounds them a second time. */
Status bnb_read(const WeightFiles *files, const BnbTensor *tensor, int64_t first, int64_t count,
                float *values);
