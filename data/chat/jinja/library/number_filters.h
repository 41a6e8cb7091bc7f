/* The filters that give a number. */
#pragma once

#include "data/chat/jinja/library/builtin.h"

extern const Builtin number_filters[];
