#include "data/chat/jinja/values/operators.h"

#include <math.h>

#include "data/chat/jinja/values/formatting.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"
#include "data/chat/jinja/values/strings.h"

const char *const operator_signs[OPERATOR_COUNT] = {
    "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Quotients round down, so a remainder has the divisor's sign. */
static Status apply_to_integers(Operator which, int64_t left, int64_t right, Object *result) {
    bool overflows;
    *result = object_integer(0);
    if (which == OPERATOR_ADD) {
        overflows = __builtin_add_overflow(left, right, &result->integer);
    } else if (which == OPERATOR_SUBTRACT) {
        overflows = __builtin_sub_overflow(left, right, &result->integer);
    } else if (which == OPERATOR_MULTIPLY) {
        overflows = __builtin_mul_overflow(left, right, &result->integer);
    } else if (which == OPERATOR_POWER) {
        overflows = power_overflows(left, right, &result->integer);
    } else if (right == 0) {
        return fail(ERROR_INPUT, "division by zero");
    } else if (!(overflows = left == INT64_MIN && right == -1)) {
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result->integer = which == OPERATOR_MODULO ? left % right + rounded_up * right
                                                   : left / right - rounded_up;
    }
    return overflows ? fail(ERROR_INPUT, "integers of over 64 bits are not supported") : OK;
}

static double divide_reals(Operator which, double left, double right) {
    if (which == OPERATOR_DIVIDE)
        return left / right;
    double rest = fmod(left, right), quotient = (left - rest) / right;
    bool rounded_up = rest != 0 && (rest < 0) != (right < 0);
    if (which == OPERATOR_MODULO)
        return rounded_up ? rest + right : rest != 0 ? rest : copysign(0, right);
    quotient -= rounded_up;
    return quotient != 0 ? round(quotient) : copysign(0, left / right);
}

static Status apply_to_reals(Operator which, double left, double right, Object *result) {
    if (which >= OPERATOR_DIVIDE && which <= OPERATOR_MODULO && right == 0)
        return fail(ERROR_INPUT, "division by zero");
    *result = object_real(which == OPERATOR_ADD        ? left + right
                          : which == OPERATOR_SUBTRACT ? left - right
                          : which == OPERATOR_MULTIPLY ? left * right
                          : which == OPERATOR_POWER    ? pow(left, right)
                                                       : divide_reals(which, left, right));
    if (which == OPERATOR_POWER && !isfinite(result->real))
        return fail(ERROR_INPUT, "a power that is not a finite real is not supported");
    return OK;
}

static Status apply_to_numbers(Operator which, Object left, Object right, Object *result) {
    bool are_whole = object_is_whole(left) && object_is_whole(right);
    if (are_whole && which != OPERATOR_DIVIDE && (which != OPERATOR_POWER || right.integer >= 0))
        return apply_to_integers(which, left.integer, right.integer, result);
    double one = object_as_real(left), other = object_as_real(right);
    if (are_whole && (one != object_as_exact(left) || other != object_as_exact(right)))
        return fail(ERROR_INPUT, "dividing integers of over 53 bits is not supported");
    return apply_to_reals(which, one, other, result);
}

static bool is_sequence(Object object) {
    return object.kind >= KIND_STRING && object.kind <= KIND_TUPLE;
}

/* Sequences of one kind, one after another, `times` over. */
static Object joined(Heap *heap, const Object *parts, int count, int64_t times) {
    Builder text = {.heap = heap};
    Object result = object_container(heap, parts[0].kind);
    if (count == 1 && !object_is_true(parts[0]))
        times = 0;
    for (; times > 0 && heap_spend(heap, 1); times--)
        for (const Object *part = parts; part < parts + count; part++)
            if (part->kind == KIND_STRING)
                builder_add_string(&text, *part);
            else
                for (int64_t i = 0; i < part->list->count; i++)
                    list_add(heap, result.list, part->list->items[i]);
    if (parts[0].kind == KIND_STRING)
        result = builder_finish(&text);
    result.safe = parts[0].safe;
    return result;
}

static Status compare(Heap *heap, Operator which, Object left, Object right, bool *holds) {
    if (which == OPERATOR_EQUAL || which == OPERATOR_UNEQUAL) {
        *holds = object_equals(heap, left, right) == (which == OPERATOR_EQUAL);
        return OK;
    }
    if (which == OPERATOR_IN || which == OPERATOR_NOT_IN) {
        TRY(sequence_contains(heap, right, left, holds));
        *holds = *holds == (which == OPERATOR_IN);
        return OK;
    }
    Order order;
    TRY(sequence_compare(heap, left, right, &order));
    *holds = order == (which <= OPERATOR_AT_MOST ? ORDER_LESS : ORDER_GREATER) ||
             (order == ORDER_EQUAL && (which == OPERATOR_AT_MOST || which == OPERATOR_AT_LEAST));
    return OK;
}

Status operator_apply(Heap *heap, Operator which, Object left, Object right, Object *result) {
    if (which >= OPERATOR_EQUAL) {
        bool holds;
        TRY(compare(heap, which, left, right, &holds));
        *result = object_boolean(holds);
    } else if (which == OPERATOR_CONCATENATE) {
        Builder text = {.heap = heap};
        TRY(print_plain(&text, left));
        TRY(print_plain(&text, right));
        *result = builder_finish(&text);
    } else if (object_is_number(left) && object_is_number(right)) {
        return apply_to_numbers(which, left, right, result);
    } else if (which == OPERATOR_MODULO && left.kind == KIND_STRING) {
        return formatting_percent(heap, left, right, result);
    } else if (which == OPERATOR_ADD && is_sequence(left) && left.kind == right.kind) {
        bool escapes = left.safe || right.safe;
        Object parts[] = {escapes ? string_escaped(heap, left) : left,
                          escapes ? string_escaped(heap, right) : right};
        *result = joined(heap, parts, 2, 1);
    } else if (which == OPERATOR_MULTIPLY && is_sequence(left) && object_is_whole(right)) {
        *result = joined(heap, &left, 1, right.integer);
    } else if (which == OPERATOR_MULTIPLY && is_sequence(right) && object_is_whole(left)) {
        *result = joined(heap, &right, 1, left.integer);
    } else if (left.kind == KIND_UNDEFINED || right.kind == KIND_UNDEFINED) {
        return object_refuse(left.kind == KIND_UNDEFINED ? left : right, "an operand");
    } else {
        return fail(ERROR_INPUT, "%s does not take values of type %s and %s", operator_signs[which],
                    object_type(left), object_type(right));
    }
    return OK;
}
