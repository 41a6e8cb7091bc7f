/* The learning rate, a pure function of the settings and the step. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/auto.h"
#include "base/error.h"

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
    int64_t steps;  /* the run's last */
    int64_t warmup_steps;
    int64_t decay_steps; /* or AUTO */
} LrSchedule;

double lr_schedule_rate(const LrSchedule *schedule, int64_t step);
/* Whether the formula ends at 0, so that the last step takes the rate of half a step earlier. */
bool lr_schedule_ends_at_zero(const LrSchedule *schedule);
/* Whether it heeds decay_steps. */
bool lr_schedule_decays(LrScheduleKind kind);
/* Refuses a floor that it cannot reach. */
Status lr_schedule_check(const LrSchedule *schedule);
