/* What Python's json module writes and simdjson refuses, for a row whose parse has failed. Each is
 * overwritten with a value that no field in use accepts, so the row is read only if it was in
 * another field. The repairs say whether they changed anything.
 *
 * No parser in Debian 12 has options for all of it. RapidJSON's take NaN, but not half a pair or a
 * number past a double's range, and json-c makes half a pair U+FFFD even in the text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* NaN, Infinity and whole numbers beyond 64 bits, which occur in scores and hashes. */
bool json_repair_numbers(char *at, const char *end);

/* Half of a surrogate pair, which a program leaves when it cuts a string by UTF-16 units. */
bool json_repair_half_pairs(char *at, const char *end);
/* Whether a parsed string has what such a half was overwritten with. */
bool json_repair_had_half_pair(const char *text, int64_t bytes);
