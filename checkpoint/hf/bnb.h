/* The NF4 weights of a folder that bitsandbytes quantised.
 *
 * `X.weight` holds the codes of the flattened tensor, under any dtype and shape. Its companions,
 * `X.weight.absmax` and so on, hold the scales and the true shape, and may lie in other files. So
 * every file's header goes into a BnbIndex before a tensor is looked up. */
#pragma once

#include "checkpoint/hf/safetensors.h"

/* Of config.json's quantization_config: accepts bitsandbytes' NF4, and refuses the rest by name. */
Status bnb_check_config(const json_t *quantization);

/* Zeroed, it is empty. */
typedef struct {
    json_t *tensors;
} BnbIndex;

/* Adds what safetensors_read_header() gave for `files[file]` of the array that is passed below. */
Status bnb_index_add(BnbIndex *index, json_t *entries, int file, int64_t start);
void bnb_index_free(BnbIndex *index);

bool bnb_is_quantized(const BnbIndex *index, const char *name);
/* Whether the name is a companion's, of a quantised tensor that is in the index. */
bool bnb_is_companion(const BnbIndex *index, const char *name);

typedef struct {
    int file;
    int64_t offset; /* in the file */
} BnbPlace;

enum { BNB_NESTED_LEVELS = 256 };

/* It owns nothing, and outlives the index. */
typedef struct {
    /* As transformers holds it in memory, but a Conv1D's is transposed, to [outputs, inputs]. */
    int64_t rows, columns;
    int64_t block_size; /* elements that share a scale */
    BnbPlace codes, scales;
    /* With double quantisation a scale is a byte, and stands for
     * nested_levels[byte] · its nested scale + nested_offset. */
    int64_t nested_block_size; /* scales that share a nested scale; 0 without */
    BnbPlace nested_scales;
    float nested_offset, nested_levels[BNB_NESTED_LEVELS];
} BnbTensor;

/* Of a name that bnb_is_quantized(). Checks that all its parts are there, and fit its shape. */
Status bnb_locate(const BnbIndex *index, const File *files, const char *name, BnbTensor *tensor);

/* Reads `count` elements of the flattened tensor, from any thread. nf4_quantize() keeps these
 * values where its blocks are the file's, that is with a block_size of NF4_BLOCK; otherwise it
 * rounds them a second time. */
Status bnb_read(const File *files, const BnbTensor *tensor, int64_t first, int64_t count,
                float *values);
