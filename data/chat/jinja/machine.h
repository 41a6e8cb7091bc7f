/* The state of one rendering: the frames of variables, and the loops in progress. */
#pragma once

#include "data/chat/jinja/syntax/tree.h"
#include "data/chat/jinja/values/builder.h"

typedef struct Frame {
    struct Frame *outer; /* in which the macro was defined */
    Object slots[];
} Frame;

typedef struct Macro {
    const Node *definition;
    Frame *outer;
} Macro;

typedef struct Machine Machine;

struct Machine {
    Heap *heap;
    const Object *globals; /* by their place in the tree's */
    Frame *frame;
    int failed_line; /* of the innermost node that failed, or 0 */

    /* The statements' side, which an expression needs for a macro or a captured block. */
    Status (*capture)(Machine *machine, const Node *statements, Object *text);
    Builder *output, *root_output;
    int loops;      /* in progress */
    List pass_ends; /* as a Rendering's */
    NodeKind jump;  /* NODE_BREAK or NODE_CONTINUE while one is on its way; else 0 */
};

Frame *machine_new_frame(Machine *machine, const Node *scope, Frame *outer);

static inline Object *machine_slot(const Machine *machine, Place place) {
    Frame *frame = machine->frame;
    for (int i = 0; i < place.hops; i++)
        frame = frame->outer;
    return &frame->slots[place.slot];
}

/* Starts the scope's variables, other than those that it binds. */
void machine_enter(Machine *machine, const Node *scope);
/* To a name, a tuple of targets or a namespace's attribute. */
Status machine_assign(Machine *machine, const Node *target, Object value);

/* Notes the node's line unless `status` is OK, and returns `status`. */
static inline Status machine_blame(Machine *machine, const Node *node, Status status) {
    if (status != OK && machine->failed_line == 0)
        machine->failed_line = node->line;
    return status;
}
