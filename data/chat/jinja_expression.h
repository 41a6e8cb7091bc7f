/* The expressions of jinja.h, which are evaluated as they are parsed. */
#pragma once

#include "base/buffers.h"
#include "base/json.h"

enum { JINJA_MAX_DEPTH = 64, JINJA_MAX_TEXT = 1 << 14 };

/* A value is JSON, or NULL for undefined, or one of the two faults. A fault spreads to whatever is
 * computed from it, so the side of an `and` that Jinja would not evaluate does no harm. */
typedef struct {
    const char *at, *end;
    json_t *scope;
    json_t *kept; /* owns every value that is made */
    json_t *unsupported, *raised;
    int depth;
    bool malformed;
} Expression;

json_t *expression_evaluate(Expression *expression);
/* Takes a word or a sign, if it is next. */
bool expression_accept(Expression *expression, const char *token);
/* NULL if none is next. */
const char *expression_name(Expression *expression);

/* Takes over a new value, which may be NULL from a failure of Jansson's. */
json_t *expression_keep(Expression *expression, json_t *value);
bool expression_is_fault(const Expression *expression, const json_t *value);
bool expression_is_true(const json_t *value);
/* As a string, or a fault. */
json_t *expression_text(Expression *expression, json_t *value);

/* An operator of two values, by its sign. */
json_t *expression_combine(Expression *expression, const char *sign, json_t *left, json_t *right);
json_t *expression_item(Expression *expression, json_t *value, json_t *key);
/* Either end may be NULL. */
json_t *expression_slice(Expression *expression, json_t *list, json_t *from, json_t *to);
json_t *expression_test(Expression *expression, const char *name, json_t *value);
/* A filter or a method of `value`, or a function if there is none; with one argument at most. */
json_t *expression_call(Expression *expression, const char *name, json_t *value, json_t *argument);
