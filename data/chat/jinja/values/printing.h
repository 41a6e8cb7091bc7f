/* Values as text, as Python's str(), repr() and json.dumps() write them. Brackets, quotes and
 * commas have the origin of the value that they belong to. */
#pragma once

#include "data/chat/jinja/values/builder.h"

Status print_plain(Builder *builder, Object object);
Status print_repr(Builder *builder, Object object);
/* print_plain() as a string; a string is given back as it is. */
Status print_to_string(Heap *heap, Object object, Object *string);

/* Zeroed, it is json.dumps() with ensure_ascii=False. */
typedef struct {
    bool ascii, sorts;
    const String *indent; /* NULL for one line */
    const String *comma, *colon;
} JsonStyle;

Status print_json(Builder *builder, Object object, const JsonStyle *style);
