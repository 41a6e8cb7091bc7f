/* Matrices of symmetric integers, as the compressed-tensors library stores them.
 *
 * A value is its code times its group's scale, rounded to the scale's type. `X.weight_scale` is
 * [rows, groups], and the codes have one of two layouts.
 * pack-quantized: `X.weight_packed` is int32, with each code plus 2^(bits − 1) from the lowest bits
 * up, and each row padded to whole words. `X.weight_shape` has the rows and the columns.
 * int-quantized: `X.weight` is int8.
 */
#pragma once

#include "checkpoint/safetensors/weight_files.h"

/* These follow the plain tensor's name. */
#define PACKED_CODES "_packed"
#define PACKED_SCALES "_scale"
#define PACKED_SHAPE "_shape"

typedef enum { PACKED_IN_WORDS, PACKED_IN_BYTES } PackedLayout;

/* What all the packed matrices of a model share. */
typedef struct {
    PackedLayout layout;
    int bits;            /* 4 or 8 */
    int64_t group;       /* 0 for a whole row */
    int activation_bits; /* of their inputs, with a scale for each token; or 0 */
} PackedScheme;

static inline bool packed_has_bits(int64_t bits) {
    return bits == 4 || bits == 8;
}

static inline const char *packed_codes_suffix(const PackedScheme *scheme) {
    return scheme->layout == PACKED_IN_WORDS ? PACKED_CODES : "";
}

FileForm packed_codes_form(const PackedScheme *scheme, int64_t rows, int64_t columns);
FileShape packed_scales_shape(const PackedScheme *scheme, int64_t rows, int64_t columns);
#define PACKED_SHAPE_FORM ((FileForm){"I64", sizeof(int64_t), {1, {2}}})

/* With its padding. */
int64_t packed_row_bytes(const PackedScheme *scheme, int64_t columns);
/* `codes` are whole numbers within the scheme's range. */
void packed_encode_row(const PackedScheme *scheme, const float *codes, int64_t columns,
                       uint8_t *row);

/* It owns nothing. */
typedef struct {
    PackedScheme scheme;
    int64_t columns;
    FilePlace codes, scales;
    DType scale_dtype;
} PackedTensor;

/* Whether a file's tensor holds a matrix's codes, and whether it goes with some that are there. */
bool packed_is_codes(const WeightFiles *files, const PackedScheme *scheme, const char *name);
bool packed_is_companion(const WeightFiles *files, const PackedScheme *scheme, const char *name);
/* Takes the plain name. Checks that all the parts are there and fit, and gives the values' shape.
 */
Status packed_locate(const WeightFiles *files, const PackedScheme *scheme, const char *name,
                     PackedTensor *tensor, FileShape *shape);

/* Reads `count` elements of the flattened tensor, from any thread. */
Status packed_read(const WeightFiles *files, const PackedTensor *tensor, int64_t first,
                   int64_t count, float *values);
