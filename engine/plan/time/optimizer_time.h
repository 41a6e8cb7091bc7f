/* The seconds that LAMB or Muon takes beyond the one sweep that state_time.h counts for every
 * optimizer. */
#pragma once

#include "engine/plan/time/unit_time.h"
#include "engine/train/update.h"

/* For the tensors of one of the stages. The updater is laid out without a device. */
Seconds optimizer_time(const Prices *prices, const Updater *updater, const Stages *stages,
                       int stage);
/* The work for one tensor that a stage's ranks share, as if one did it all. The tensor's optimizer
 * may be NULL. */
double optimizer_shared_seconds(const Prices *prices, const Optimizer *optimizer,
                                const Tensor *tensor);
/* Whether a step also has an all-reduce of a few numbers for each tensor. */
bool optimizer_all_reduces(const ParamGrouping *groups);
