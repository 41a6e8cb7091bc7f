/* For a job that does not fit its memory or its ranks: the flags that would make it, each one tried
 * before it is named. */
#pragma once

#include "engine/plan/plan.h"

/* Says by how much `plan` does not fit, and what would. Always fails. */
Status fit_suggestions_refuse(const PlanRequest *request, const Plan *plan);
/* If `planned` leaves ranks without data, says so, with a mesh that would not. */
void fit_suggestions_warn_of_idle_ranks(const PlanRequest *request, const TrainerConfig *planned);
