/* Jinja's tests: what may follow `is`. */
#pragma once

#include "data/chat/jinja/library/builtin.h"

extern const Builtin predicates[];
