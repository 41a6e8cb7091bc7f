/* JSON through Jansson, with errors that name the key at fault. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "base/error.h"

/* Jansson takes up to 80 times a text's size for its values. This much holds a safetensors header
 * of 200,000 tensors, or an index of a million. */
enum { JSON_MEMORY_BYTES = 256 << 20 };

/* Refuses, in one pass that allocates nothing, a text whose values would take over `memory`. */
Status json_check_size(const char *text, int64_t bytes, int64_t memory);

/* These want an object at the top, accept a byte-order mark, and check the size first. */
Status json_parse_within(const char *text, int64_t bytes, int64_t memory, json_t **object);
Status json_parse(const char *text, int64_t bytes, json_t **object);
Status json_read(const char *path, json_t **object);

/* Read a key. Where it is missing or null, the optional ones leave `value` as it is. */
Status json_need_integer(const json_t *object, const char *key, int64_t min, int64_t max,
                         int64_t *value);
Status json_optional_integer(const json_t *object, const char *key, int64_t min, int64_t max,
                             int64_t *value);
Status json_optional_number(const json_t *object, const char *key, double min, double max,
                            double *value);
Status json_optional_boolean(const json_t *object, const char *key, bool *value);
Status json_optional_string(const json_t *object, const char *key, const char **value);
/* A checksum or an identifier, kept as 16 hexadecimal digits. */
Status json_need_hex(const json_t *object, const char *key, uint64_t *value);

/* The key's value, or NULL where it is missing or null. */
json_t *json_present(const json_t *object, const char *key);

/* Whether an array, which may be NULL, has an item that equals `value`. */
bool json_lists(const json_t *array, const json_t *value);

json_t *json_hex(uint64_t value);
/* A string from any bytes, such as a path: what is not UTF-8 becomes '?'. */
json_t *json_text(const char *text);
/* The same for bytes that must come back exactly: unless they are UTF-8, each one above ASCII is
 * kept as a character of private use. */
json_t *json_bytes(const char *text);
/* As json_string_value(), and undoes that. */
const char *json_bytes_value(const json_t *string);

/* Indented, with a final newline, and reals in the fewest digits that read back exactly. The caller
 * frees it. */
char *json_print(const json_t *value);
/* Print to a new file, or atomically over an old one, and release `value`. */
Status json_save(const char *path, json_t *value);

/* The fewest digits that read back as `value`. */
typedef struct {
    char text[32];
} Digits;

Digits digits_of(double value);
