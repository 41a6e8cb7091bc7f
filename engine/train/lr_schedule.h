/* The learning rate, a pure function of the settings and of how far the run has come, in steps,
 * samples or tokens. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/auto.h"
#include "base/error.h"
#include "data/sampling/sampler.h"

/* The names that --schedule takes, in the order of the kinds. */
#define LR_SCHEDULE_NAMES "constant|linear|cosine|wsd|polynomial|exponential|inverse-sqrt"

typedef enum {
    SCHEDULE_CONSTANT,
    SCHEDULE_LINEAR,
    SCHEDULE_COSINE,
    SCHEDULE_WSD,
    SCHEDULE_POLYNOMIAL,
    SCHEDULE_EXPONENTIAL,
    SCHEDULE_INVERSE_SQRT,
} LrScheduleKind;

typedef struct {
    LrScheduleKind kind;
    double lr, min_lr, power;
    int64_t origin; /* the step that it began after: 0, unless it has been reset */
    RunUnit unit;   /* of the rest */
    int64_t length; /* from there to the run's end */
    int64_t warmup;
    int64_t decay; /* or AUTO */
} LrSchedule;

/* Of the step that takes the schedule from `before` to `after`. */
double lr_schedule_rate(const LrSchedule *schedule, int64_t before, int64_t after);
/* Whether the formula ends at 0, so that the last step takes the rate of half a step earlier. */
bool lr_schedule_ends_at_zero(const LrSchedule *schedule);
/* Whether it heeds `decay`. */
bool lr_schedule_decays(LrScheduleKind kind);
/* Refuses a floor that it cannot reach. */
Status lr_schedule_check(const LrSchedule *schedule);
