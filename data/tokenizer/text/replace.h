/* Replacing one string of bytes with another. */
#pragma once

#include "base/buffers.h"

/* Adds `text` to `result` with `to` in place of each `from`, which is not empty. */
static inline void text_add_replaced(Text *result, const char *text, int64_t bytes,
                                     const char *from, int64_t from_bytes, const char *to,
                                     int64_t to_bytes) {
    const char *end = text + bytes, *found;
    while ((found = memmem(text, (size_t)(end - text), from, (size_t)from_bytes))) {
        text_add(result, text, found - text);
        text_add(result, to, to_bytes);
        text = found + from_bytes;
    }
    text_add(result, text, end - text);
}
