/* How many of each sequence's tokens the inner blocks see, where they drop the others. */
#pragma once

#include "base/numbers.h"

/* Zeroed, none are dropped. */
typedef struct {
    int64_t from;  /* kept at step 1 */
    int64_t steps; /* after which all are */
} DropSchedule;

/* At most, in a step of a run whose sequences have up to `seq_len` tokens. */
static inline int64_t drop_schedule_kept(DropSchedule schedule, int64_t seq_len, int64_t step) {
    if (step > schedule.steps)
        return seq_len;
    return schedule.from + (seq_len - schedule.from) * (step - 1) / schedule.steps;
}
