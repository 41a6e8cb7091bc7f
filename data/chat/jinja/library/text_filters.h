/* The filters that give a string. tojson is transformers', which is Python's json.dumps(). */
#pragma once

#include "data/chat/jinja/library/builtin.h"

extern const Builtin text_filters[];
