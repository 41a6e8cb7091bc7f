/* Where the exports of --export-every go: DIR-step-00000100 or model-step-00000100.tar.gz, beside
 * the target or, where that has no room beside it, inside. */
#pragma once

#include "checkpoint/sharded/catalog.h"

Path export_step_path(const char *target, int64_t step);
/* The steps under whose name something lies, or is being drafted, in no order. */
Catalog export_steps_present(const char *target);
