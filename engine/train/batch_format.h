/* The micro-batches of a configuration whose strategy is decided. */
#pragma once

#include "engine/train/config.h"

BatchFormat trainer_batch_format(const TrainerConfig *config);
