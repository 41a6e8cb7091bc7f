/* Growing arrays of bytes and of ids. Zeroed, they are empty; free() releases the pointer. */
#pragma once

#include <string.h>

#include "base/memory.h"

typedef struct {
    char *data; /* with a NUL after it, once anything has been added */
    int64_t bytes, capacity;
} Text;

typedef struct {
    int32_t *items;
    int64_t count, capacity;
} Ids;

static inline void text_add(Text *text, const char *data, int64_t bytes) {
    if (!text->data || text->bytes + bytes >= text->capacity) {
        text->capacity = 2 * (text->bytes + bytes) + 64;
        text->data = memory_resize(text->data, text->capacity, 1);
    }
    if (bytes > 0)
        memcpy(text->data + text->bytes, data, (size_t)bytes);
    text->bytes += bytes;
    text->data[text->bytes] = '\0';
}

/* Removes the first `bytes`. */
static inline void text_drop(Text *text, int64_t bytes) {
    if (bytes == 0)
        return;
    text->bytes -= bytes;
    memmove(text->data, text->data + bytes, (size_t)text->bytes + 1);
}

/* Makes room for `count` more, and gives the place of the first. */
static inline int32_t *ids_reserve(Ids *ids, int64_t count) {
    if (!ids->items || ids->count + count > ids->capacity) {
        ids->capacity = 2 * (ids->count + count) + 16;
        ids->items = memory_resize(ids->items, ids->capacity, sizeof *ids->items);
    }
    return ids->items + ids->count;
}

static inline void ids_add(Ids *ids, int32_t id) {
    *ids_reserve(ids, 1) = id;
    ids->count++;
}

static inline void ids_extend(Ids *ids, const Ids *more) {
    for (int64_t i = 0; i < more->count; i++)
        ids_add(ids, more->items[i]);
}

static inline bool ids_contain(const Ids *ids, int32_t id) {
    for (int64_t i = 0; i < ids->count; i++)
        if (ids->items[i] == id)
            return true;
    return false;
}
