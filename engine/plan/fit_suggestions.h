/* For a job that does not fit: the flags that would make it, each one tried before it is named. */
#pragma once

#include "engine/plan/planner.h"

/* Says by how much `plan` does not fit, and what would. Always fails. */
Status fit_suggestions_refuse(const PlanRequest *request, const Plan *plan);
