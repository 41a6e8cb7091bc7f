/* The learning rate, a pure function of the settings and the step. */
#pragma once

#include "engine/cli/options/options.h"

/* `origin` is the step that the schedule began after: 0, unless it has been reset. */
double schedule_rate(const Options *options, int64_t origin, int64_t step);
/* Whether the formula ends at 0, so that the last step takes the rate of half a step earlier. */
bool schedule_ends_at_zero(const Options *options);
/* Whether it heeds --decay-steps. */
bool schedule_decays(const Options *options);
/* Refuses settings that contradict each other. */
Status schedule_check(const Options *options);
