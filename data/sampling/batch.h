/* A micro-batch, as the loader lays it out in one array of int32.
 *
 * It is rows of one length, or else examples. Those make one row: their documents lie end to end,
 * and then comes a little padding, in documents of its own that have no targets. So the length of
 * that row differs from one micro-batch to the next, but the lengths are few, because libraries
 * prepare for each.
 */
#pragma once

#include "base/numbers.h"

/* It begins with these arrays, each with an element for every token. Those up to LOADER_ARRAYS are
 * a Row's, but for the order, and only examples have the others. */
enum {
    LOADER_INPUTS,
    LOADER_TARGETS,
    LOADER_ORDER, /* the positions, sorted by input and then by position */
    LOADER_STARTS,
    LOADER_ENDS,
    LOADER_ARRAYS,
    LOADER_TYPES = LOADER_ARRAYS,
    LOADER_LABELS,    /* an example's own at its first token, and NO_TARGET elsewhere */
    LOADER_SEQUENCES, /* the number of the token's document among the global batch's */
    LOADER_EXAMPLE_ARRAYS,
};

/* Of every micro-batch of a run. */
typedef struct {
    int64_t samples;
    int documents; /* in an example; 0 for rows */
    /* A row of examples is a multiple of the first. From any length to twice that there are about
     * so many lengths at most. */
    int64_t granule, lengths_an_octave;
} BatchFormat;

/* What a step holds. They are doubles to be summed over the ranks. */
typedef struct {
    double targets;
    double labels; /* the examples that have one */
    double tokens; /* that are not padding */
    double samples;
    double kept; /* of the examples' tokens, those that are not dropped */
} BatchCounts;

typedef struct {
    int64_t seq_len;         /* of each row */
    int64_t samples, tokens; /* that are not padding, which may be none */
    BatchCounts step; /* of all of this rank's micro-batches in the step, if the loader counts */
} LoadedBatch;

static inline int64_t batch_rows(const BatchFormat *format) {
    return format->documents ? 1 : format->samples;
}

/* What so many tokens are rounded up to a multiple of. It never falls as they rise. */
static inline int64_t batch_granule(const BatchFormat *format, int64_t tokens) {
    int64_t granule = format->granule;
    while (2 * granule * format->lengths_an_octave < tokens)
        granule *= 2;
    return granule;
}

/* The length of the row that holds examples of so many tokens in all. */
static inline int64_t batch_padded(const BatchFormat *format, int64_t tokens) {
    return round_up(max64(tokens, 1), batch_granule(format, tokens));
}

/* The longest row, where no sample or document is longer than `seq_len`. */
static inline int64_t batch_longest_row(const BatchFormat *format, int64_t seq_len) {
    int64_t documents = format->samples * format->documents;
    return documents ? batch_padded(format, documents * seq_len) : seq_len;
}

/* Where the arrays end, for rows of `seq_len`. After rows come their [rows] lengths: the tokens
 * before each one's padding. After examples come [samples · documents + 1] bounds: where each
 * document starts, and then where the last ends. One that is missing is empty. */
static inline int64_t batch_table_offset(const BatchFormat *format, int64_t seq_len) {
    return batch_rows(format) * seq_len *
           (format->documents ? LOADER_EXAMPLE_ARRAYS : LOADER_ARRAYS);
}

static inline int64_t batch_elements(const BatchFormat *format, int64_t seq_len) {
    return batch_table_offset(format, seq_len) +
           (format->documents ? format->samples * format->documents + 1 : format->samples);
}
