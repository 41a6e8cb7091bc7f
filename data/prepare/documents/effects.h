/* What the rows have made use of, as bits, so that a flag which changed nothing can be refused. */
#pragma once

#include <stdint.h>

enum {
    EFFECT_TEMPLATE = 1 << 0,
    EFFECT_TRAIN_ON = 1 << 1,
    EFFECT_AS_CHAT = 1 << 2,
    /* The rest only tell what was found. */
    EFFECT_TYPED_TOOLS = 1 << 3,      /* a table held tools or their arguments as structs */
    EFFECT_TEXT_BESIDE_CHAT = 1 << 4, /* a text was read, where a conversation could have been */
    EFFECT_PAIR_UNREAD = 1 << 5,      /* a row was read as something else than the pair it has */
    EFFECT_PAIR = 1 << 6, /* a row has the shape of a pair, even if it could not be read */
};

#define EFFECT_MAPPING(number) ((uint64_t)1 << (16 + (number)))
#define ALL_EFFECTS UINT64_MAX
