/* The functions that every template has: Jinja's, and the two that transformers adds. */
#pragma once

#include "data/chat/jinja/library/builtin.h"

/* Undefined if there is none such. `now` is what strftime_now() formats, in seconds since 1970,
 * with no time zone. */
Object global_named(Heap *heap, const char *name, int64_t now);
