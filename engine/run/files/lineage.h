/* Which line of a run's history a state is on. A launch that carries out a --resume PATH or a
 * --reset, or that changes what the run computes, makes a fork. A lineage is the JSON list of the
 * forks so far, and checkpoints carry it. */
#pragma once

#include "base/json.h"

#define LINEAGE_KEY "forks"

/* A manifest's, which the caller releases. NULL gives an empty one. */
json_t *lineage_of(const json_t *manifest);

/* Forks after `step`. It takes over `request`, which is NULL for a mere change, and `given`: the
 * names of the settings that the command did not leave to `auto`. */
void lineage_fork(json_t *lineage, int64_t step, json_t *request, json_t *given);
/* A fork that only makes the run longer, so that the request before it still stands. */
void lineage_lengthen(json_t *lineage, int64_t step);

/* The list of requests that the last fork carried out, or NULL. */
const json_t *lineage_requests(const json_t *lineage);
/* Whether the last fork's command gave a setting that is not among `given`. */
bool lineage_gave_more(const json_t *lineage, const json_t *given);
/* The last step, up to `step`, that two lineages of one run have in common. */
int64_t lineage_shared_step(const json_t *one, const json_t *other, int64_t step);
