/* Distillation, which lies over an objective that predicts tokens: its mean cross-entropy becomes
 * (1 − w) · that + w · T² · KL(teacher ‖ student). The teacher is the trainer's companion.
 *
 * Evaluations leave the teacher out, and so score the student alone. */
#pragma once

#include "engine/train/objectives/objective.h"

/* These three take the place of the objective's own entries in training, and are those unless
 * `settings` have a teacher. */
void *distillation_train(const Objective *objective, const ObjectiveInput *input,
                         const ObjectiveSettings *settings, float scale);
int distillation_named_sums(const Objective *objective, const ObjectiveSettings *settings);
LossTerms distillation_terms(const Objective *objective, const StepTotals *totals,
                             const ObjectiveSettings *settings);
