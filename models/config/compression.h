/* What makes a model smaller than its weights are: they are rounded and pruned on their way into
 * the forward pass. It acts on the tensors for which is_compressible() holds, and on their inputs.
 * kernels/operations/compress.h has the arithmetic. Zeroed, it is none.
 */
#pragma once

#include "base/path.h"

typedef struct {
    int weight_bits;     /* 0 leaves the weights unrounded */
    int64_t group;       /* inputs that share a scale, which divide every row; 0 for a whole row */
    int activation_bits; /* of those layers' inputs, with a scale for each token; or 0 */
    /* After the rounding, a mask takes out this share of each matrix, or two in each four. */
    double pruned_share;
    bool two_of_four;
} Compression;

enum { PRUNING_RUN = 4 }; /* 2:4's neighbours in a row */

static inline bool compression_prunes(const Compression *compression) {
    return compression->pruned_share > 0 || compression->two_of_four;
}

static inline bool compression_changes_weights(const Compression *compression) {
    return compression->weight_bits || compression_prunes(compression);
}

static inline bool compression_is_any(const Compression *compression) {
    return compression_changes_weights(compression) || compression->activation_bits;
}

static inline bool compression_prunes_alike(const Compression *a, const Compression *b) {
    return a->pruned_share == b->pruned_share && a->two_of_four == b->two_of_four;
}

/* In a matrix that has so many columns. */
static inline int64_t compression_group(const Compression *compression, int64_t columns) {
    return compression->group ? compression->group : columns;
}

/* In words, for a log; empty for none. */
Path compression_text(const Compression *compression);
