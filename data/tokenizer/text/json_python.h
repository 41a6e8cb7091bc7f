/* JSON as Python writes it, with the two things that Jansson does not read.
 *
 * U+0000, in a key or a string, is held as the bytes C0 80, as in Java's modified UTF-8, so that
 * every text is still a C string. Jansson calls those bytes invalid: make such a key or string with
 * its _nocheck functions. An integer beyond 64 bits, which is how transformers writes "no limit",
 * is held as a real. */
#pragma once

#include "base/json.h"

#define SPELT_NUL "\xC0\x80"

/* As json_parse() and json_print(). */
Status json_python_parse(const char *text, int64_t bytes, json_t **object);
char *json_python_print(const json_t *value);

/* The text with its NULs as they are, which the caller frees. */
char *json_python_bytes(const char *spelt, int64_t *bytes);
