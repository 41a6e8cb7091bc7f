/* JSON rows through simdjson, which is many times faster than Jansson and has no C interface. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"

/* This many bytes after a row must be readable. */
enum { ROW_PADDING = 64, MAX_ROW_DEPTH = 1024 };

/* Two numbers that no data has. A table gives each object every key that any row has, and its
 * reader writes the first for a null there, which may have been no key at all; as a Value it is
 * null. The second stands for a number that cannot be held, or a table's date or decimal. */
#define FILLED_NULL (-1.0078125e-300)
#define FILLED_NULL_TEXT "-1.0078125e-300"
#define LOST_NUMBER (-1.015625e-300)
#define LOST_NUMBER_TEXT "-1.015625e-300"

typedef enum {
    VALUE_ABSENT,
    VALUE_NULL,
    VALUE_BOOLEAN,
    VALUE_INTEGER, /* 3.0 too */
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_OBJECT,
} ValueKind;

/* It lasts until its parser takes the next row. */
typedef struct {
    ValueKind kind;
    int64_t number;   /* a boolean, an integer, a string's bytes, or whether a list has items */
    const char *text; /* with a NUL after it, and perhaps some within */
    uint64_t element[2];
} Value;

/* For one thread. */
typedef struct RowParser RowParser;

RowParser *row_parser_create(void);
void row_parser_destroy(RowParser *parser);
Status row_parse(RowParser *parser, const char *text, int64_t bytes, Value *row);

/* The last of that name. Absent if `object` is none. */
Value value_field(const Value *object, const char *name);

/* These visit a list's items, or an object's fields, until one fails. */
typedef Status (*ValueVisit)(void *context, const Value *item);
Status value_each(const Value *list, ValueVisit visit, void *context);
typedef Status (*FieldVisit)(void *context, const char *name, const Value *value);
Status value_each_field(const Value *object, FieldVisit visit, void *context);

/* A copy of a string, a list or an object, which may hold the two numbers above. With `repaired`,
 * what json_repair_numbers() writes is a LOST_NUMBER. */
json_t *value_to_json(const Value *value, bool repaired);

static inline bool value_is_given(const Value *value) {
    return value->kind > VALUE_NULL;
}

/* Whether it is given, and is not empty, false or 0. */
static inline bool value_has_any(const Value *value) {
    return value->kind == VALUE_REAL || value->kind == VALUE_OBJECT ||
           (value_is_given(value) && value->number != 0);
}

/* "a string", "null" and so on. */
static inline const char *value_described(const Value *value) {
    static const char *const names[] = {"missing",  "null",     "true or false", "a number",
                                        "a number", "a string", "a list",        "an object"};
    return names[value->kind];
}

#ifdef __cplusplus
}
#endif
