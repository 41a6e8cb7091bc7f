/* Unicode characters in UTF-8. Text is valid UTF-8 unless a function says otherwise. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define UTF8 "UTF-8"

typedef struct {
    const char *encoding; /* by iconv's name: UTF-8, or UTF-16 or UTF-32 with LE or BE */
    int32_t bytes;
} ByteOrderMark;

/* The one that any bytes begin with, which their first four decide. Without one it is UTF-8, and
 * has no bytes. */
ByteOrderMark unicode_byte_order_mark(const char *text, int64_t bytes);

typedef struct {
    char text[5];
    int bytes;
} Character;

Character character_of(int32_t code);

static inline bool utf8_continues(char byte) {
    return (byte & 0xC0) == 0x80;
}

/* The character at `*at`, which moves past it. */
static inline int32_t utf8_next(const char *text, int64_t *at) {
    int32_t code = (unsigned char)text[(*at)++];
    if (code < 0x80)
        return code;
    int extra = 1 + (code >= 0xE0) + (code >= 0xF0);
    for (code &= 0x3F >> extra; extra > 0; extra--)
        code = code << 6 | (text[(*at)++] & 0x3F);
    return code;
}

/* The character that ends at `*at`, which moves to its start. */
static inline int32_t utf8_previous(const char *text, int64_t *at) {
    while (utf8_continues(text[--*at])) {
    }
    int64_t start = *at;
    return utf8_next(text, &start);
}

/* These take any bytes. The first gives how many at the start are right for one character, and
 * whether they complete it. */
int utf8_measure(const char *text, int64_t bytes, bool *complete);
/* The length of the longest start that is whole characters. */
int64_t utf8_valid_bytes(const char *text, int64_t bytes);

static inline bool utf8_is_valid(const char *text, int64_t bytes) {
    return utf8_valid_bytes(text, bytes) == bytes;
}

/* What Python's strip() leaves of a text: gives its start, and changes `bytes`. */
const char *utf8_trim(const char *text, int64_t *bytes);

/* Where the run of ASCII from `at` ends. */
static inline int64_t ascii_end(const char *text, int64_t at, int64_t bytes) {
    for (uint64_t word; at + 8 <= bytes; at += 8) {
        memcpy(&word, text + at, sizeof word);
        if (word & 0x8080808080808080)
            break;
    }
    while (at < bytes && (unsigned char)text[at] < 0x80)
        at++;
    return at;
}

bool unicode_is_white_space(int32_t code);
