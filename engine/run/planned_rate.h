/* The time model's estimate of a run, to be shown beside its measured rate. */
#pragma once

#include "engine/run/job.h"

/* Every rank calls it before memory is reserved, and rank 0 gets the figures. On the CPU that rank
 * measures the machine while the others wait, unless the run's `steps` are too few or too quick to
 * be worth it. */
Status planned_rate_find(Job *job, const TrainerConfig *planned, int64_t steps, PlannedRate *rate);
