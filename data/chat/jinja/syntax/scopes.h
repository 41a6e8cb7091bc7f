/* Gives every name in a tree its place, by Jinja's rules.
 *
 * A variable belongs to the scope that assigns it, from that scope's start: a loop's body, a macro,
 * a with, a block whose output is captured, or the template. It starts as the outer variable of its
 * name. Failing that it starts as the global, unless the scope's first mention of it is an
 * assignment outside any if; then it starts undefined. */
#pragma once

#include "data/chat/jinja/syntax/tree.h"

/* Takes a tree that has only its root. */
Status scopes_resolve(Heap *heap, Tree *tree);
