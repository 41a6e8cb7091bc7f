/* What the formats share whose tokens are one array of integers in the file. */
#pragma once

#include "data/formats/readers/token_format.h"

/* Turns `count` integers at the start of `values` into int64_t, in place. */
void integers_widen(IntegerType type, int64_t *values, int64_t count);
/* A format's read(), once its open() has set `start` and `type`. */
Status flat_read(TokenFile *file, int64_t first, int64_t count, int64_t *ids);
/* Sets `count` from the file's size, and refuses a size that is not that of `promised` tokens or,
 * where that is negative, of a whole number of them. */
Status flat_measure(TokenFile *file, int64_t promised);
/* The `count` spans between count + 1 offsets, which may be any numbers. */
void spans_between(const int64_t *offsets, int64_t count, Span *spans);
