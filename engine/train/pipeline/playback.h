/* How long a step's lists of actions take, given what each action does.
 *
 * It plays what actions.h lists, as the executor queues it: a rank computes on one stream, and has
 * another for each direction's messages. A message starts when it has been made, both ranks'
 * streams have come to it and its buffer is free. The time is linear in the actions of all ranks.
 */
#pragma once

#include "engine/train/pipeline/compute_order.h"

typedef struct {
    double compute;
    double message; /* the one that it then sends, if any */
} ComputeSeconds;

typedef ComputeSeconds (*ComputeTimer)(void *context, Compute compute);

typedef struct {
    double busy; /* computing */
    double end;  /* of its last FORWARD or BACKWARD, from the step's start */
} RankSeconds;

/* Fills one of `ranks` for each of the pipeline's, and gives the latest end. */
double playback_run(const Pipeline *pipeline, ComputeTimer timer, void *context,
                    RankSeconds *ranks);
