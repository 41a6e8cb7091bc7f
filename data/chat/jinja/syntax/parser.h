/* A template's text to its tree. A tag that is not implemented is refused here; a filter, a test or
 * a method only when it is reached. */
#pragma once

#include "data/chat/jinja/syntax/tree.h"

/* Gives the outermost scope, whose names scopes.h has yet to place. */
Status parser_run(Heap *heap, const char *source, int64_t bytes, Node **root);
