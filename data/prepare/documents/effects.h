/* What the rows have made use of, as bits, so that a flag which changed nothing can be refused. */
#pragma once

#include <stdint.h>

enum {
    EFFECT_TEMPLATE = 1 << 0,
    EFFECT_TRAIN_ON = 1 << 1,
    EFFECT_AS_CHAT = 1 << 2,
    /* These two are for the log. */
    EFFECT_TYPED_TOOLS = 1 << 3,      /* a table held tools or their arguments as structs */
    EFFECT_TEXT_BESIDE_CHAT = 1 << 4, /* a text was read, where a conversation could have been */
};

#define EFFECT_MAPPING(number) ((uint64_t)1 << (16 + (number)))
#define ALL_EFFECTS UINT64_MAX
