/* A decided strategy as the flags that ask for it. */
#pragma once

#include "base/path.h"
#include "engine/train/config.h"

/* Every flag that has an effect on this job, except --save-mode, which depends on the host. */
Path layout_flags_all(const TrainerConfig *config);
/* The flags whose values differ from `given`. Those that it leaves on AUTO are not named. */
Path layout_flags_changed(const Strategy *given, const TrainerConfig *config);
/* Whether `name`, without its dashes, is one that layout_flags_all() can give. */
bool layout_flags_include(const char *name);
