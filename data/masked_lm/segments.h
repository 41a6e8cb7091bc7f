/* Where the segments of a sentence pair begin and end: between sentences if possible, and otherwise
 * between words. */
#pragma once

#include "data/masked_lm/masking.h"

/* Tokens of one document. */
typedef struct {
    const int32_t *ids;
    int64_t count;
    bool opens_document;
} Excerpt;

/* One of the best places from `least` to `most` for a segment to begin, chosen by `key`. */
int64_t segment_start(const Masker *masker, Excerpt text, int64_t least, int64_t most,
                      uint64_t key);
/* A stand-in for the segment `like`, of at most `room` tokens. It is about as long and ends in the
 * same way, so that only its sense tells the two apart. Neither is empty. */
Excerpt segment_imitate(const Masker *masker, Excerpt text, Excerpt like, int64_t room,
                        uint64_t key);
