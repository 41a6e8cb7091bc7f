/* How a launch's settings differ from those that a checkpoint has saved, in words. */
#pragma once

#include "base/json.h"
#include "base/path.h"
#include "models/config/config.h"

/* A value as it would be typed; "unset" for NULL. */
Path setting_text(const json_t *value);

/* Adds "NAME was BEFORE and is now NOW" to a list. */
void differences_add(Path *list, const char *name, const char *before, const char *now);
/* That for each key of config.json in which two models differ. */
void differences_add_models(Path *list, const ModelConfig *before, const ModelConfig *now);
