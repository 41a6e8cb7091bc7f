/* The lists and objects of a row as Jansson holds them, for a chat template. Until they are settled
 * they may hold the two numbers of json_row.h. */
#pragma once

#include "base/json.h"
#include "data/prepare/documents/row_reader.h"

/* A field that holds a list or an object, or one as a string of JSON, and then counts as used. It
 * is NULL if it is absent or empty. Release it even if this fails. */
Status row_json_field(RowReader *reader, const Value *row, const char *field, json_t **value);
/* The same for a value within one, which may be NULL. */
Status row_json_decode(json_t *given, json_t **value);

bool row_json_is_filled(const json_t *value);
/* The key's value, or NULL where it is missing or any kind of null. */
json_t *row_json_get(const json_t *object, const char *key);
/* Removes the keys that a table has filled in, at any depth, and refuses a number that was lost. */
Status row_json_settle(json_t *value);

/* As value_described(). */
const char *row_json_described(const json_t *value);
