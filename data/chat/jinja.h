/* Enough of Jinja, set up as transformers does, to find out what a chat template makes of a few
 * conversations: if, for, set, and expressions on strings, whole numbers, lists and objects.
 *
 * Nothing is approximated. Anything else is a failure if it is reached, and so is every operation
 * that looks inside a string, because trials cannot show what those do with other text. */
#pragma once

#include "base/buffers.h"
#include "base/json.h"

/* Adds to `output`. `raised` says that the failure is the template's own raise_exception(). */
Status jinja_render(const char *source, const json_t *variables, Text *output, bool *raised);
