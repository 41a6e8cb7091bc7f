/* `inspect RUN` on one screen: how far the run is, how well it does, and what to do next. */
#pragma once

#include "base/json.h"

/* Reads inspect_run()'s report, whose state has been printed. */
void run_summary_print(const json_t *report);
