/* The cosines and sines of rotary position embedding. */
#pragma once

#include "models/config/config.h"

/* Writes rows `first` to `first + count` of the table that the rope operation takes. Frequencies
 * and angles are fp32 and rounded at the same steps as in transformers: at position 131,071 one
 * unit in a frequency's last place already moves the angle by up to a hundredth of a radian.
 * A row is [rotary_size]: the cosines, then the sines, both times the attention factor. */
void rope_table_fill(const RopeConfig *rope, int64_t rotary_size, int64_t first, int64_t count,
                     float *table);
/* LongRoPE's other table, for long documents. */
void rope_table_fill_long(const RopeConfig *rope, int64_t rotary_size, int64_t first, int64_t count,
                          float *table);
