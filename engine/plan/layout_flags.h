/* A decided strategy as the flags that ask for it. */
#pragma once

#include "base/path.h"
#include "engine/train/config.h"

/* All that have an effect on this job, but for --save-mode, which is the host's affair. */
Path layout_flags_all(const TrainerConfig *config);
/* Those to add to a command that gave `given`. What that left to AUTO stays so. */
Path layout_flags_changed(const Strategy *given, const TrainerConfig *config);
/* Whether `name`, without its dashes, is one that the first of those can give. */
bool layout_flags_include(const char *name);
