/* The methods of Python's str. */
#pragma once

#include "data/chat/jinja/library/builtin.h"

extern const Builtin string_methods[];

/* Filters share these two. The variant is a Sides for the first, and a Case for the second. */
Status string_method_strip(const Call *call, Object *result);
Status string_method_case(const Call *call, Object *result);
