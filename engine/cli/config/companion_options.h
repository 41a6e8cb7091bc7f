/* The frozen model, if any, that the flags ask to have run beside the one that trains. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/resume/companion_source.h"

/* Both come after objective_options_resolve(). */

/* Decides distillation's settings in `options`, and refuses those that could have no effect. */
Status companion_options_resolve(const Options *given, Options *options);
/* It points into the options' texts. */
CompanionRequest companion_request(const Options *options);
