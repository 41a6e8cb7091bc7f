/* What the host works out for an encoder from a micro-batch of examples, for this tensor rank's own
 * tokens: their positions, the order of those, and a pick of the tokens that have a next-sentence
 * label. The feed sends them to the device with the rest. */
#pragma once

#include "models/layers/token_pick.h"

enum { ENCODER_FIELD_ARRAYS = 2 + TOKEN_PICK_ARRAYS };

/* `batch` points into host memory, and `own` are this rank's tokens of it. Fills `fields`,
 * [ENCODER_FIELD_ARRAYS, own]. */
void encoder_fields_make(const ModelConfig *config, const MicroBatch *batch, ContextRun own,
                         int32_t *fields);
/* From a copy of those on the device. */
EncoderInputs encoder_fields_bind(const MicroBatch *batch, ContextRun own, const int32_t *fields);
