/* The time model: an estimate of a training step at the run's full batch and length.
 *
 * It prices each unit's work and traffic with a row of the hardware table, and plays the lists of
 * actions that the trainer runs. It needs no device, and the same inputs give the same figures.
 */
#pragma once

#include "engine/plan/time/hardware.h"
#include "engine/train/config.h"
#include "engine/train/pipeline/compute_order.h"

/* The first three are those of the rank that is busy for longest, and add up to `seconds`. */
typedef struct {
    double compute;
    double traffic; /* that compute does not hide, offloading's included */
    double bubble;  /* waiting for other stages of the pipeline */
    double seconds;
    double tokens_per_second; /* of the whole job */
    double mfu;               /* as `train` reports it; 0 where the hardware has no peak */
} StepTime;

/* The strategy must be decided, and valid. A host has `node_ranks` ranks. */
StepTime step_time_estimate(const TrainerConfig *config, int node_ranks, const Hardware *hardware);

struct StageTime;
/* Gives the time at which each of a pipeline's ranks ends its last action. */
void step_time_play(const Pipeline *pipeline, const struct StageTime *stages, double *ends);

/* The arithmetic of a training step that MFU counts. */
double step_time_flops(const TrainerConfig *config);
