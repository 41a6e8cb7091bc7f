/* Python's binary operators. An integer that outgrows 64 bits is refused. */
#pragma once

#include "data/chat/jinja/values/object.h"

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_CONCATENATE,
    OPERATOR_EQUAL,
    OPERATOR_UNEQUAL,
    OPERATOR_LESS,
    OPERATOR_AT_MOST,
    OPERATOR_GREATER,
    OPERATOR_AT_LEAST,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
    OPERATOR_COUNT
} Operator;

extern const char *const operator_signs[OPERATOR_COUNT];

Status operator_apply(Heap *heap, Operator which, Object left, Object right, Object *result);
