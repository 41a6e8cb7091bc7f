#include "data/chat/jinja/library/predicates.h"

#include "data/chat/jinja/values/operators.h"

#define KIND(name) (1 << KIND_##name)
/* What has a length and can be subscripted. */
#define SEQUENCES                                                                                  \
    (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT))

static Status is_of_kinds(const Call *call, Object *result) {
    *result = object_boolean(call->builtin->variant >> call->self.kind & 1);
    return OK;
}

static Status is_boolean(const Call *call, Object *result) {
    *result = object_boolean(call->self.kind == KIND_BOOLEAN &&
                             call->self.integer == call->builtin->variant);
    return OK;
}

static Status is_escaped(const Call *call, Object *result) {
    *result = object_boolean(call->self.safe);
    return OK;
}

static Status leaves_remainder(const Call *call, Object *result) {
    Object divisor = call->given[0].kind == KIND_ABSENT ? object_integer(2) : call->given[0], rest;
    TRY(operator_apply(call->heap, OPERATOR_MODULO, call->self, divisor, &rest));
    *result =
        object_boolean(object_equals(call->heap, rest, object_integer(call->builtin->variant)));
    return OK;
}

static Status compares(const Call *call, Object *result) {
    return operator_apply(call->heap, (Operator)call->builtin->variant, call->self, call->given[0],
                          result);
}

/* Whether other equal values are one object is Python's own affair. */
static Status is_same(const Call *call, Object *result) {
    Object one = call->self, other = call->given[0];
    *result = object_boolean(one.kind == other.kind && object_equals(call->heap, one, other));
    if (!result->integer || one.kind == KIND_NONE || one.kind == KIND_BOOLEAN)
        return OK;
    if (one.kind != KIND_LIST && one.kind != KIND_DICT && one.kind != KIND_NAMESPACE)
        return fail(ERROR_INPUT, "on equal values of type %s it is not supported",
                    object_type(one));
    result->integer = one.list == other.list;
    return OK;
}

#define WITH_OTHER .required = 1, .parameters = {"other"}, .is_positional = true

const Builtin predicates[] = {
    {"defined", is_of_kinds, .variant = ~KIND(UNDEFINED)},
    {"undefined", is_of_kinds, .variant = KIND(UNDEFINED)},
    {"none", is_of_kinds, .variant = KIND(NONE)},
    {"boolean", is_of_kinds, .variant = KIND(BOOLEAN)},
    {"integer", is_of_kinds, .variant = KIND(INTEGER)},
    {"float", is_of_kinds, .variant = KIND(REAL)},
    {"number", is_of_kinds, .variant = KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
    {"string", is_of_kinds, .variant = KIND(STRING)},
    {"mapping", is_of_kinds, .variant = KIND(DICT)},
    {"sequence", is_of_kinds, .variant = SEQUENCES},
    {"iterable", is_of_kinds, .variant = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", is_of_kinds,
     .variant = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)},
    {"true", is_boolean, .variant = true},
    {"false", is_boolean, .variant = false},
    {"escaped", .run = is_escaped},
    {"odd", leaves_remainder, .variant = 1},
    {"even", leaves_remainder, .variant = 0},
    {"divisibleby", leaves_remainder, .required = 1, .parameters = {"num"}},
    {"sameas", is_same, WITH_OTHER},
    {"in", compares, OPERATOR_IN, WITH_OTHER},
    {"==", compares, OPERATOR_EQUAL, WITH_OTHER},
    {"eq", compares, OPERATOR_EQUAL, WITH_OTHER},
    {"equalto", compares, OPERATOR_EQUAL, WITH_OTHER},
    {"!=", compares, OPERATOR_UNEQUAL, WITH_OTHER},
    {"ne", compares, OPERATOR_UNEQUAL, WITH_OTHER},
    {"<", compares, OPERATOR_LESS, WITH_OTHER},
    {"lt", compares, OPERATOR_LESS, WITH_OTHER},
    {"lessthan", compares, OPERATOR_LESS, WITH_OTHER},
    {"<=", compares, OPERATOR_AT_MOST, WITH_OTHER},
    {"le", compares, OPERATOR_AT_MOST, WITH_OTHER},
    {">", compares, OPERATOR_GREATER, WITH_OTHER},
    {"gt", compares, OPERATOR_GREATER, WITH_OTHER},
    {"greaterthan", compares, OPERATOR_GREATER, WITH_OTHER},
    {">=", compares, OPERATOR_AT_LEAST, WITH_OTHER},
    {"ge", compares, OPERATOR_AT_LEAST, WITH_OTHER},
    {0}};
