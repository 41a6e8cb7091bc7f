/* What Python does with text. Every Object here is a string, and offsets are in bytes. */
#pragma once

#include "data/chat/jinja/values/builder.h"

typedef enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } Sides;
typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITAL } Case;

/* As str.isspace(). */
bool string_is_space(int32_t code);

/* The characters in the first `bytes`. */
int64_t string_length(Heap *heap, const String *string, int64_t bytes);
/* Where the character of that index begins; the end, for an index beyond it. */
int64_t string_offset(Heap *heap, const String *string, int64_t index);

/* The first place from `start` on, and the last that ends by `end`; -1 if there is none. */
int64_t string_find(Heap *heap, const String *string, const String *part, int64_t start);
int64_t string_find_last(Heap *heap, const String *string, const String *part, int64_t end);

/* Takes white space off, or else any of `characters` if that is not NULL. */
Object string_strip(Heap *heap, Object string, const String *characters, Sides sides);
/* At most `count` times, unless that is negative. What the template puts in has the origin of what
 * it replaces. */
Object string_replace(Heap *heap, Object string, const String *old, Object with, int64_t count);
/* A list. `separator` is NULL for runs of white space, and never empty. */
Object string_split(Heap *heap, Object string, const String *separator, int64_t count, Sides from);
Object string_lines(Heap *heap, Object string, bool keeps_ends);
Object string_in_case(Heap *heap, Object string, Case wanted);
/* Markup, escaped for HTML unless it was Markup already. */
Object string_escaped(Heap *heap, Object string);
