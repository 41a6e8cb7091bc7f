/* The micro-batches of a configuration whose strategy is decided. */
#pragma once

#include "engine/train/config.h"

BatchFormat trainer_batch_format(const TrainerConfig *config);
/* What a row of kept tokens is a multiple of, where tokens are dropped. */
int64_t trainer_kept_granule(const TrainerConfig *config);
