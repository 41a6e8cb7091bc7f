/* Python's two ways of putting values into a pattern. Neither takes Markup for the pattern. */
#pragma once

#include "data/chat/jinja/values/object.h"

/* pattern % values, with %s, %r, %d, %i, %e, %f and %g, their flags, widths and precisions. */
Status formatting_percent(Heap *heap, Object pattern, Object values, Object *result);
/* pattern.format(), with the fields {}, {0} and {name}. `named` is a dict's list. */
Status formatting_braces(Heap *heap, Object pattern, const List *positional, const List *named,
                         Object *result);
