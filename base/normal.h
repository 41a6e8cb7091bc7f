/* Counter-based normal deviates. They use no maths library, so hosts agree on every bit. */
#pragma once

#include <stdint.h>

/* The values at positions `first` onwards under `key`, with a mean of 0. */
void normal_fill(uint64_t key, int64_t first, int64_t count, float std, float *values);
