/* A checkpoint's weights as its run's forward pass used them.
 *
 * The files hold the masters and the masks, which a resume needs. Rounding a value a second time
 * may move it, so all here starts from the masters. Each call allocates about STATE_CHUNK floats
 * while it lasts. */
#pragma once

#include "checkpoint/sharded/reader.h"

/* As checkpoint_read() of MASTER_SLOT, but quantised and pruned where the run did that. */
Status checkpoint_read_compressed(Checkpoint *checkpoint, int thread, int tensor,
                                  const Region *region, float *values);

/* Of some whole rows of a quantised tensor, on thread 0, where `context` is the Checkpoint. Both
 * need room for [rows, columns]. A pruned weight's code is 0, and the scales are [rows, groups]. */
Status checkpoint_read_codes(void *context, int tensor, int64_t row, int64_t rows, float *codes);
Status checkpoint_read_scales(void *context, int tensor, int64_t row, int64_t rows, float *scales);
