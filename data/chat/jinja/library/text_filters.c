#include "data/chat/jinja/library/text_filters.h"

#include "base/unicode.h"
#include "data/chat/jinja/library/string_methods.h"
#include "data/chat/jinja/values/formatting.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"
#include "data/chat/jinja/values/strings.h"

static Status as_string(const Call *call, Object *result) {
    *result = call->self;
    result->safe |= call->builtin->variant;
    return OK;
}

static Status escape(const Call *call, Object *result) {
    *result = string_escaped(call->heap, call->self);
    return OK;
}

static Status replace(const Call *call, Object *result) {
    Object old, with;
    int64_t count = -1;
    TRY(print_to_string(call->heap, call->given[0], &old));
    TRY(print_to_string(call->heap, call->given[1], &with));
    if (call->given[2].kind != KIND_NONE)
        TRY(call_integer(call, 2, &count));
    *result = string_replace(call->heap, call->self, old.string, with, count);
    return OK;
}

static bool parts_words(int32_t code) {
    return string_is_space(code) || code == '-' || code == '(' || code == '{' || code == '[' ||
           code == '<';
}

static Status title(const Call *call, Object *result) {
    Heap *heap = call->heap;
    const String *own = call->self.string;
    Builder text = {.heap = heap};
    for (int64_t start = 0, end; start < own->bytes && heap_spend(heap, 1); start = end) {
        int64_t second = start;
        bool is_word = !parts_words(utf8_next(own->data, &second));
        end = second;
        for (int64_t at = end;
             is_word && at < own->bytes && !parts_words(utf8_next(own->data, &at));)
            end = at;
        Object first = string_part(heap, call->self, start, second);
        Object rest = string_part(heap, call->self, second, end);
        builder_add_string(&text, string_in_case(heap, first, CASE_UPPER));
        builder_add_string(&text, string_in_case(heap, rest, CASE_LOWER));
    }
    *result = builder_finish(&text);
    return OK;
}

/* A string, or that many spaces. */
static Status read_indent(const Call *call, int place, int64_t width, Object *indent) {
    Builder spaces = {.heap = call->heap};
    *indent = call->given[place];
    if (indent->kind == KIND_STRING)
        return indent->safe ? fail(ERROR_INPUT, "a safe string to indent by is not supported") : OK;
    TRY(call_integer(call, place, &width));
    builder_add_repeated(&spaces, ' ', width, ORIGIN_TEMPLATE);
    *indent = builder_finish(&spaces);
    return OK;
}

static Status indent(const Call *call, Object *result) {
    Object margin;
    Builder ended = {.heap = call->heap}, text = {.heap = call->heap};
    if (call->self.kind != KIND_STRING)
        return object_refuse(call->self, "indented");
    TRY(read_indent(call, 0, 4, &margin));
    builder_add_string(&ended, call->self);
    builder_add_text(&ended, "\n", ORIGIN_TEMPLATE);
    const List *lines = string_lines(call->heap, builder_finish(&ended), false).list;
    for (int64_t i = 0; i < lines->count; i++) {
        builder_add_text(&text, i > 0 ? "\n" : "", ORIGIN_TEMPLATE);
        if (i == 0 ? object_is_true(call->given[1])
                   : object_is_true(lines->items[i]) || object_is_true(call->given[2]))
            builder_add_string(&text, margin);
        builder_add_string(&text, lines->items[i]);
    }
    *result = builder_finish(&text);
    result->safe = call->self.safe;
    return OK;
}

static Status format(const Call *call, Object *result) {
    List values = call->arguments->positional;
    if (call->arguments->named.count > 0)
        return fail(ERROR_INPUT, "named values are not supported");
    return formatting_percent(call->heap, call->self, (Object){.kind = KIND_TUPLE, .list = &values},
                              result);
}

static bool is_given(Object argument) {
    return argument.kind != KIND_ABSENT && argument.kind != KIND_NONE;
}

static Status to_json(const Call *call, Object *result) {
    JsonStyle style = {.ascii = object_is_true(call->given[0]),
                       .sorts = object_is_true(call->given[3])};
    if (is_given(call->given[1])) {
        Object margin;
        TRY(read_indent(call, 1, 0, &margin));
        style.indent = margin.string;
    }
    if (is_given(call->given[2])) {
        List pair;
        TRY(sequence_items(call->heap, call->given[2], &pair));
        if (pair.count != 2 || pair.items[0].kind != KIND_STRING ||
            pair.items[1].kind != KIND_STRING)
            return fail(ERROR_INPUT, "the separators are not two strings");
        style.comma = pair.items[0].string;
        style.colon = pair.items[1].string;
    }
    Builder text = {.heap = call->heap};
    TRY(print_json(&text, call->self, &style));
    *result = builder_finish(&text);
    return OK;
}

const Builtin text_filters[] = {
    {"string", as_string, false, .takes_text = true},
    {"safe", as_string, true, .takes_text = true},
    {"escape", escape, .takes_text = true},
    {"e", escape, .takes_text = true},
    {"trim", string_method_strip, SIDE_BOTH, .parameters = {"chars"}, .takes_text = true},
    {"lower", string_method_case, CASE_LOWER, .takes_text = true},
    {"upper", string_method_case, CASE_UPPER, .takes_text = true},
    {"capitalize", string_method_case, CASE_CAPITAL, .takes_text = true},
    {"title", title, .takes_text = true},
    {"replace", replace, .required = 2, .parameters = {"old", "new", "count"}, .takes_text = true},
    {"indent", indent, .parameters = {"width", "first", "blank"}},
    {"format", format, .is_variadic = true, .takes_text = true},
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {0}};
