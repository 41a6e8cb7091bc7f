/* Strings made from pieces, each byte keeping its origin. Offsets are in bytes. */
#pragma once

#include "data/chat/jinja/values/object.h"

/* Set `heap`, and zero the rest. */
typedef struct {
    Heap *heap;
    char *data;
    int64_t bytes, capacity;
    Span *spans;
    int64_t span_count, span_capacity;
} Builder;

void builder_add(Builder *builder, const char *data, int64_t bytes, int32_t origin);
void builder_add_text(Builder *builder, const char *text, int32_t origin);
void builder_add_repeated(Builder *builder, char byte, int64_t count, int32_t origin);
void builder_add_string(Builder *builder, Object string);
void builder_add_part(Builder *builder, Object string, int64_t start, int64_t end);

/* Gives what stands for a character, in `room` if need be, or NULL to keep it. */
typedef const char *Escape(int32_t code, char room[16]);
/* An escape has the origin of its character. */
void builder_add_escaped(Builder *builder, Object string, Escape *escape);

/* Add nothing more to the builder afterwards. */
Object builder_finish(const Builder *builder);

/* The longest stretch from `start` on, which is inside the string, that has one origin. */
Span string_run(Object string, int64_t start);
/* It is Markup if the string is. */
Object string_part(Heap *heap, Object string, int64_t start, int64_t end);
