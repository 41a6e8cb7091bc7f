/* The settings that shape a run's result: which a resumed run inherits, and which may differ. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/start.h"

/* What is left to `auto` stays as the run has it, whatever this version would choose. */
Status saved_options_inherit(const Resume *resume, Options *options);
/* Refuses resolved options, a model or data that differ from the checkpoint's without leave.
 * `applied` gets the differences that have it. */
Status saved_options_compare(const Start *start, const Progress *progress, const Options *options,
                             Path *applied);
