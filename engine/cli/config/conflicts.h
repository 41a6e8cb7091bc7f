/* Flags that contradict each other, or lack one that they need. Nothing is opened to tell. */
#pragma once

#include "engine/cli/options/options.h"

/* Of `train` and `plan`. */
Status conflicts_refuse(const Options *given);
