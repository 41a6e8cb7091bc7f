/* Makes any bytes safe to show. Whatever could steer a terminal, begin a line or reorder one is
 * spelt out: \n, \r, \t, \x1b for the other controls of ASCII and for a byte that is not UTF-8, and
 * \u202e for a character. Nothing here allocates. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* The most that one byte becomes. */
enum { ESCAPE_GROWTH = 6 };

/* Writes to `shown` as much as fits in `room` with a NUL, in whole characters. */
void escape_text(const char *text, char *shown, int64_t room);
bool escape_is_needed(const char *text);

/* One line on standard output; the format has no newline. */
void print_line(const char *format, ...) PRINTF_LIKE(1);
/* A text whose own newlines and tabs are meant. JSON keeps its value. */
void print_block(const char *text, int64_t bytes);
