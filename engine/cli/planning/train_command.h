/* The command that trains as a plan says, for a shell. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/plan/plan.h"

/* The ranks that it starts on a host, or 0 where a launcher must start each one. */
int train_command_nproc(const PlanRequest *request);
/* It has the flags that `plan` was given and `train` takes, and then the whole layout. The
 * caller frees it. */
char *train_command(const Options *given, const PlanRequest *request, const Plan *plan);
/* The command names the same --config, whose lines may be `plan`'s alone. */
void train_command_warn_of_config(const Options *given);
