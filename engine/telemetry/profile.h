/* --profile A:B: a trace of those steps, which are also the range that Nsight captures. All ranks
 * make the same calls. A trace that cannot be written is a warning. */
#pragma once

#include "base/auto.h"
#include "engine/telemetry/rank_stats.h"
#include "shard/cluster/control.h"

typedef struct {
    int64_t first, last; /* 0 and 0 for no profile */
} ProfileRange;

/* The first four are set before the first step. */
typedef struct {
    ProfileRange range;
    Path folder;
    Timeline *timeline;
    Control *control;
    Trace trace;
    bool open;
    double seconds, busiest_bubble, mean_bubble; /* sums over the traced steps */
} Profile;

/* Reads "A:B", "A" or NULL, for a run of `steps`, which may be AUTO. */
Status profile_parse(const char *text, int64_t steps, ProfileRange *range);

/* Before anything of `step` is queued. */
Status profile_before_step(Profile *profile, int64_t step);
/* Counts a step that has ended, and took `seconds`, towards the bubble's share. */
void profile_note_step(Profile *profile, int64_t step, double seconds, const RankStats *stats);
/* Once `step` has ended. With `last`, no other will. */
Status profile_after_step(Profile *profile, int64_t step, bool last);
void profile_close(Profile *profile);
