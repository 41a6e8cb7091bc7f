#include "data/chat/jinja_expression.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"

enum { MAX_SIGNS = 8, NOT_LEVEL = 2, MAX_DIGITS = 9 };

/* From the loosest binding to the tightest. */
static const char *const levels[][MAX_SIGNS] = {
    {"or"}, {"and"}, {"==", "!=", "<=", ">=", "<", ">", "in"}, {"+", "-"}, {"~"}, {"%"}};

static bool in_word(char byte) {
    return isalnum((unsigned char)byte) || byte == '_';
}

static char next_byte(Expression *expression) {
    while (expression->at < expression->end && isspace((unsigned char)*expression->at))
        expression->at++;
    return expression->at < expression->end && !expression->malformed ? *expression->at : '\0';
}

bool expression_accept(Expression *expression, const char *token) {
    int64_t length = (int64_t)strlen(token);
    if (!next_byte(expression) || expression->end - expression->at < length ||
        memcmp(expression->at, token, (size_t)length) != 0 ||
        (in_word(*token) && in_word(expression->at[length])))
        return false;
    expression->at += length;
    return true;
}

static json_t *malformed(Expression *expression) {
    expression->malformed = true;
    return expression->unsupported;
}

static json_t *closed_by(Expression *expression, const char *token, json_t *value) {
    return expression_accept(expression, token) ? value : malformed(expression);
}

static json_t *word(Expression *expression) {
    if (!in_word(next_byte(expression)))
        return malformed(expression);
    const char *start = expression->at;
    while (expression->at < expression->end && in_word(*expression->at))
        expression->at++;
    return expression_keep(expression, json_stringn(start, (size_t)(expression->at - start)));
}

const char *expression_name(Expression *expression) {
    return json_string_value(word(expression));
}

static json_t *string_literal(Expression *expression) {
    static const char escapes[] = "ntr\\'\"", meanings[] = "\n\t\r\\'\"";
    Text text = {0};
    text_add(&text, "", 0);
    char quote = *expression->at++;
    for (; expression->at < expression->end && *expression->at != quote; expression->at++) {
        const char *escape = *expression->at == '\\' ? strchr(escapes, *++expression->at) : "";
        expression->malformed |= !escape;
        text_add(&text, escape && *escape ? &meanings[escape - escapes] : expression->at, 1);
    }
    json_t *value = expression_keep(expression, json_stringn(text.data, (size_t)text.bytes));
    free(text.data);
    return closed_by(expression, (char[]){quote, '\0'}, value);
}

static json_t *list_literal(Expression *expression) {
    json_t *list = json_array();
    bool valid = true;
    while (!expression->malformed && !expression_accept(expression, "]")) {
        json_t *item = expression_evaluate(expression);
        valid &= json_is_string(item) && json_array_append(list, item) == 0;
        expression->malformed |=
            !expression_accept(expression, ",") && next_byte(expression) != ']';
    }
    list = expression_keep(expression, list);
    return valid ? list : expression->unsupported;
}

static json_t *call(Expression *expression, const char *name, json_t *value) {
    json_t *argument = NULL;
    if (expression_accept(expression, "(") && !expression_accept(expression, ")"))
        argument = closed_by(expression, ")", expression_evaluate(expression));
    return name ? expression_call(expression, name, value, argument) : expression->unsupported;
}

static json_t *primary(Expression *expression) {
    char first = next_byte(expression);
    if (first == '\'' || first == '"')
        return string_literal(expression);
    if (expression_accept(expression, "("))
        return closed_by(expression, ")", expression_evaluate(expression));
    if (expression_accept(expression, "["))
        return list_literal(expression);
    bool negative = expression_accept(expression, "-");
    const char *name = expression_name(expression);
    if (name && !name[strspn(name, "0123456789")] && strlen(name) <= MAX_DIGITS)
        return expression_keep(expression,
                               json_integer((negative ? -1 : 1) * strtol(name, NULL, 10)));
    if (!name || negative || isdigit((unsigned char)*name))
        return malformed(expression);
    if (next_byte(expression) == '(')
        return call(expression, name, NULL);
    return strcasecmp(name, "true") == 0    ? json_true()
           : strcasecmp(name, "false") == 0 ? json_false()
           : strcasecmp(name, "none") == 0  ? json_null()
                                            : json_object_get(expression->scope, name);
}

static json_t *negated(Expression *expression, json_t *value) {
    return expression_is_fault(expression, value) ? value
                                                  : json_boolean(!expression_is_true(value));
}

static json_t *subscript(Expression *expression, json_t *value) {
    json_t *from = next_byte(expression) == ':' ? NULL : expression_evaluate(expression);
    if (!expression_accept(expression, ":"))
        return expression_item(expression, value, from);
    json_t *to = next_byte(expression) == ']' ? NULL : expression_evaluate(expression);
    return expression_slice(expression, value, from, to);
}

static json_t *with_suffixes(Expression *expression, json_t *value) {
    for (;;) {
        if (expression_accept(expression, "[")) {
            value = closed_by(expression, "]", subscript(expression, value));
        } else if (expression_accept(expression, ".")) {
            json_t *name = word(expression);
            value = next_byte(expression) == '(' ? call(expression, json_string_value(name), value)
                                                 : expression_item(expression, value, name);
        } else if (expression_accept(expression, "|")) {
            value = call(expression, expression_name(expression), value);
        } else if (expression_accept(expression, "is")) {
            bool negates = expression_accept(expression, "not");
            const char *name = expression_name(expression);
            value = expression_test(expression, name ? name : "", value);
            value = negates ? negated(expression, value) : value;
        } else {
            return value;
        }
    }
}

static json_t *operation(Expression *expression, int level) {
    if (level == COUNT_OF(levels))
        return with_suffixes(expression, primary(expression));
    int negations = 0;
    while (level == NOT_LEVEL && expression_accept(expression, "not"))
        negations++;
    json_t *value = operation(expression, level + 1);
    for (;;) {
        bool negates = level == NOT_LEVEL && expression_accept(expression, "not");
        const char *const *sign = levels[level];
        while (*sign && !expression_accept(expression, *sign))
            sign++;
        expression->malformed |= negates && (!*sign || strcmp(*sign, "in") != 0);
        if (!*sign)
            break;
        value = expression_combine(expression, *sign, value, operation(expression, level + 1));
        negations += negates;
        if (level == NOT_LEVEL) /* a < b < c is not (a < b) < c */
            break;
    }
    while (negations-- > 0)
        value = negated(expression, value);
    return value;
}

json_t *expression_evaluate(Expression *expression) {
    expression->malformed |= ++expression->depth > JINJA_MAX_DEPTH;
    json_t *value = expression->malformed ? expression->unsupported : operation(expression, 0);
    if (expression_accept(expression, "if")) {
        json_t *condition = operation(expression, 0);
        json_t *other =
            expression_accept(expression, "else") ? expression_evaluate(expression) : NULL;
        value = expression_is_fault(expression, condition) ? condition
                : expression_is_true(condition)            ? value
                                                           : other;
    }
    expression->depth--;
    return value;
}
