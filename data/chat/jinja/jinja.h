/* Jinja 3.1 as transformers sets it up for chat templates: the immutable sandbox, trim_blocks and
 * lstrip_blocks, break and continue, its tojson, raise_exception, strftime_now and generation tags.
 *
 * syntax/ turns the text into a tree, values/ has Python's values, library/ the filters, tests and
 * methods, and the modules beside this one run the tree. Nothing is approximated: what is not
 * implemented fails, and is named. Each byte of the output keeps the origin of the value that it
 * came from. */
#pragma once

#include "data/chat/jinja/values/object.h"

enum { JINJA_MAX_SOURCE_BYTES = 1 << 20 };

/* It never changes, so threads may share it. */
typedef struct Jinja Jinja;

/* `*jinja` is NULL if this fails. */
Status jinja_parse(const char *source, int64_t bytes, Jinja **jinja);
/* Takes NULL too. */
void jinja_free(Jinja *jinja);

/* Whether it may read a variable, or call a global function, of this name. */
bool jinja_reads(const Jinja *jinja, const char *name);

typedef struct {
    Heap heap;   /* holds the rest; free it even if rendering fails */
    String text; /* its spans are all that is not the template's */
    /* Integers: where in the text each pass ended, of loops that are in no other loop. A pass that
     * wrote nothing to the text itself has none. */
    List pass_ends;
} Rendering;

typedef struct {
    const List *variables; /* a dict's list */
    int64_t bytes;         /* about how much they hold, which the limits grow with */
    int64_t now;           /* for strftime_now(), in seconds since 1970, with no time zone */
} JinjaInput;

Status jinja_render(const Jinja *jinja, const JinjaInput *input, Rendering *rendering);
