/* The kinds of thing that `inspect` shows. */
#pragma once

#include "checkpoint/source.h"
#include "engine/cli/inspect/report.h"

/* Also of one checkpoint. */
Status inspect_run(const Options *options, const char *path, int *exit_status);
Status inspect_model(const Options *options, const char *path);
Status inspect_data(const Options *options, const char *path);
/* Data for an encoder; or, where `model` is NULL, stored examples for any. */
Status inspect_masked_lm(const Options *options, const char *path, const ModelSource *model);
/* The samples of --step. */
Status inspect_step(const Options *options, const char *path);
