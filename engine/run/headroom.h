/* Plans a run within `ulimit -v` and `ulimit -d`, so that one that starts can finish. What the plan
 * may take is the limit, less what is mapped already and what the run will map beside its plan. */
#pragma once

#include "engine/run/run.h"

/* As job_plan(), for a run whose data is open. Every rank calls it. */
Status headroom_plan(const Run *run, const Strategy *preferred, TrainerConfig *planned);
