/* The stages, order and traffic that follow from a trainer's configuration, without a Trainer. */
#pragma once

#include "engine/train/config.h"
#include "shard/parallel/stages.h"

/* Balanced by each unit's arithmetic for a token at the run's length. Neither the hardware nor the
 * rest of the strategy has a say. */
Stages trainer_stages(const TrainerConfig *config);
/* Those stages with their layers, as in "embedding, 0-7 | 8-16 | 17, head". */
Path trainer_stages_text(const TrainerConfig *config);
/* The order of a training step of that many micro-batches; forward only if the trainer is. */
Pipeline trainer_pipeline(const TrainerConfig *config, const Stages *stages, int64_t micro_batches);
/* What a model's rank sends in such a step. */
Traffic trainer_planned_traffic(const TrainerConfig *config, const ShardedModel *model,
                                int64_t micro_batches);
