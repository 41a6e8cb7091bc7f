/* `inspect RUN` on one screen: how far the run is, how well it does, and what to do next. */
#pragma once

#include "base/json.h"

/* Reads inspect_run()'s report, whose state has been printed. */
void run_summary_print(const json_t *report);
/* The compression, the adapter and the base model of one of its checkpoints, which may be NULL. */
void run_summary_print_base(const json_t *checkpoint);
