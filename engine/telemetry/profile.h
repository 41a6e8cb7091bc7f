/* --profile A:B: a trace of those steps, which are also the range that Nsight captures. All ranks
 * make the same calls. A trace that cannot be written is a warning. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/telemetry/timeline.h"
#include "shard/cluster/control.h"

typedef struct {
    int64_t first, last; /* 0 and 0 for no profile */
    Path folder;
    Timeline *timeline;
    Control *control;
    Trace trace;
    bool open;
} Profile;

/* Reads the range. The caller sets `timeline` and `control` before the first step. */
Status profile_choose(Profile *profile, const Options *options);

/* Before anything of `step` is queued. */
Status profile_before_step(Profile *profile, int64_t step);
/* Once `step` has ended. With `last`, no other will. */
Status profile_after_step(Profile *profile, int64_t step, bool last);
void profile_close(Profile *profile);
