/* Finds any filter, and has those that work on items. What Jinja computes lazily is computed here
 * at once. */
#pragma once

#include "data/chat/jinja/library/builtin.h"

/* NULL if there is none such. */
const Builtin *filter_find(const char *name, int64_t bytes);
