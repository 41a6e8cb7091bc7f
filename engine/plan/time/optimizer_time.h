/* The seconds that LAMB or Muon takes beyond the one sweep that state_time.h counts for every
 * optimizer. */
#pragma once

#include "engine/plan/time/unit_time.h"
#include "engine/train/update.h"

/* For the tensors of one stage. The updater is laid out without a device. */
Seconds optimizer_time(const Prices *prices, const Updater *updater, Stage stage);
/* Whether a step also has an all-reduce of a few numbers for each tensor. */
bool optimizer_all_reduces(const ParamGrouping *groups);
