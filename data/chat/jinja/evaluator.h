/* The values of expressions. */
#pragma once

#include "data/chat/jinja/machine.h"

/* A for loop. Its filter is asked about an item only when that is needed, as in Jinja, so it sees
 * what the body has done to a namespace. */
typedef struct Loop {
    const Node *filter; /* a scope, or NULL */
    Frame *frame;
    List source;
    int64_t asked; /* how many of the source */
    List items;    /* those that passed */
    int64_t index;
} Loop;

/* Filters until the loop has `count` items, or its source has run out. */
Status evaluate_loop_items(Machine *machine, Loop *loop, int64_t count);

Status evaluate(Machine *machine, const Node *node, Object *value);
