/* Which of two layouts that fit is the better.
 *
 * One that gives every rank data comes before one that does not. After that it is the step's
 * estimated time, with small surcharges that settle near-ties for the simpler layout and for the
 * one with memory to spare.
 */
#pragma once

#include "engine/plan/plan.h"

typedef struct {
    bool idles;
    double score; /* no less than the seconds, and never lower for more seconds or more bytes */
} Merit;

/* Of a decided configuration that takes those seconds, and those bytes of a rank's memory. */
Merit ranking_merit(const PlanRequest *request, const TrainerConfig *config, double seconds,
                    int64_t device, int64_t host);
Merit ranking_merit_of(const PlanRequest *request, const Plan *plan);

/* Negative if the first is the better, and 0 for a tie. */
static inline int ranking_compare(Merit first, Merit second) {
    if (first.idles != second.idles)
        return first.idles ? 1 : -1;
    return (first.score > second.score) - (first.score < second.score);
}
