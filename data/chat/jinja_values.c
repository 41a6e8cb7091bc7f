/* What operators, tests, filters and functions give. */
#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/jinja_expression.h"

enum { MAX_VALUES = 1 << 14 };

#define IS(name, word) (strcmp((name), (word)) == 0)

json_t *expression_keep(Expression *expression, json_t *value) {
    if (json_array_size(expression->kept) < MAX_VALUES &&
        json_string_length(value) <= JINJA_MAX_TEXT)
        return json_array_append_new(expression->kept, value) ? expression->unsupported : value;
    json_decref(value);
    return expression->unsupported;
}

bool expression_is_fault(const Expression *expression, const json_t *value) {
    return value == expression->unsupported || value == expression->raised;
}

bool expression_is_true(const json_t *value) {
    return json_is_true(value) || json_integer_value(value) || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

json_t *expression_text(Expression *expression, json_t *value) {
    if (json_is_string(value) || expression_is_fault(expression, value))
        return value;
    return value ? expression->unsupported : expression_keep(expression, json_string(""));
}

static json_t *contains(Expression *expression, json_t *whole, json_t *part) {
    if (json_is_object(whole) && json_is_string(part))
        return json_boolean(json_object_get(whole, json_string_value(part)));
    for (size_t i = 0; i < json_array_size(whole); i++)
        if (json_equal(json_array_get(whole, i), part))
            return json_true();
    return json_is_array(whole) ? json_false() : expression->unsupported;
}

static json_t *calculate(Expression *expression, const char *sign, json_int_t a, json_int_t b) {
    if (*sign == '<' || *sign == '>')
        return json_boolean(a == b ? sign[1] == '=' : (a < b) == (*sign == '<'));
    if (llabs(a) > INT32_MAX || llabs(b) > INT32_MAX || (*sign == '%' && (a < 0 || b <= 0)))
        return expression->unsupported;
    return expression_keep(expression, json_integer(*sign == '+'   ? a + b
                                                    : *sign == '-' ? a - b
                                                                   : a % b));
}

json_t *expression_combine(Expression *expression, const char *sign, json_t *left, json_t *right) {
    if (IS(sign, "~")) {
        left = expression_text(expression, left);
        right = expression_text(expression, right);
    }
    if (expression_is_fault(expression, left))
        return left;
    if (IS(sign, "and") || IS(sign, "or"))
        return expression_is_true(left) == IS(sign, "and") ? right : left;
    if (expression_is_fault(expression, right))
        return right;
    if (IS(sign, "==") || IS(sign, "!="))
        return (json_is_boolean(left) && json_is_integer(right)) ||
                       (json_is_integer(left) && json_is_boolean(right))
                   ? expression->unsupported
                   : json_boolean((left == right || json_equal(left, right)) == IS(sign, "=="));
    if (IS(sign, "in"))
        return contains(expression, right, left);
    if (json_is_integer(left) && json_is_integer(right))
        return calculate(expression, sign, json_integer_value(left), json_integer_value(right));
    if (json_is_string(left) && json_is_string(right) && strchr("+~", *sign))
        return expression_keep(
            expression, json_sprintf("%s%s", json_string_value(left), json_string_value(right)));
    return expression->unsupported;
}

static int64_t place_in(const json_t *list, const json_t *index) {
    json_int_t place = json_integer_value(index);
    return place < 0 ? place + (int64_t)json_array_size(list) : place;
}

json_t *expression_item(Expression *expression, json_t *value, json_t *key) {
    if (expression_is_fault(expression, value))
        return value;
    if (json_is_object(value) && json_is_string(key))
        return json_object_get(value, json_string_value(key));
    if (json_is_array(value) && json_is_integer(key))
        return json_array_get(value, (size_t)place_in(value, key));
    return expression->unsupported;
}

json_t *expression_slice(Expression *expression, json_t *list, json_t *from, json_t *to) {
    if (!json_is_array(list) || (from && !json_is_integer(from)) || (to && !json_is_integer(to)))
        return expression->unsupported;
    json_t *slice = json_array();
    int64_t size = (int64_t)json_array_size(list), end = to ? place_in(list, to) : size;
    for (int64_t i = max64(place_in(list, from), 0); i < min64(end, size); i++)
        json_array_append(slice, json_array_get(list, (size_t)i));
    return expression_keep(expression, slice);
}

json_t *expression_test(Expression *expression, const char *name, json_t *value) {
    const struct {
        const char *name;
        bool holds;
    } tests[] = {{"defined", value != NULL},        {"undefined", value == NULL},
                 {"none", json_is_null(value)},     {"string", json_is_string(value)},
                 {"true", json_is_true(value)},     {"false", json_is_false(value)},
                 {"mapping", json_is_object(value)}};
    if (expression_is_fault(expression, value))
        return value;
    for (int i = 0; i < COUNT_OF(tests); i++)
        if (IS(name, tests[i].name))
            return json_boolean(tests[i].holds);
    return expression->unsupported;
}

static json_t *today(Expression *expression, const char *format) {
    char text[64];
    struct tm parts;
    if (!IS(format, "%d %b %Y") || !localtime_r(&(time_t){time(NULL)}, &parts))
        return expression->unsupported;
    strftime(text, sizeof text, "%d %b %Y", &parts);
    return expression_keep(expression, json_string(text));
}

json_t *expression_call(Expression *expression, const char *name, json_t *value, json_t *argument) {
    if (expression_is_fault(expression, value))
        return value;
    if (IS(name, "raise_exception"))
        return expression->raised;
    if (IS(name, "strftime_now") && json_is_string(argument))
        return today(expression, json_string_value(argument));
    if (IS(name, "default") && argument)
        return value ? value : argument;
    if (IS(name, "get") && json_is_object(value) && json_is_string(argument)) {
        json_t *found = json_object_get(value, json_string_value(argument));
        return found ? found : json_null();
    }
    if (IS(name, "length") && json_is_array(value) && !argument)
        return expression_keep(expression, json_integer((json_int_t)json_array_size(value)));
    if ((IS(name, "trim") || IS(name, "strip")) && json_is_string(value) && !argument) {
        int64_t bytes = (int64_t)json_string_length(value);
        const char *text = utf8_trim(json_string_value(value), &bytes);
        return expression_keep(expression, json_stringn(text, (size_t)bytes));
    }
    return expression->unsupported;
}
