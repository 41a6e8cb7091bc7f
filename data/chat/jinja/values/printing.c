#include "data/chat/jinja/values/printing.h"

#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "data/chat/jinja/values/sequences.h"

/* The fewest digits that read back as the number, as D.DDDe+XX. Above a power of two the reals lie
 * further apart, so there the next digit up may do where the nearest does not. */
static Digits shortest(double size) {
    Digits digits;
    for (int precision = 0; precision <= 16; precision++) {
        snprintf(digits.text, sizeof digits.text, "%.*e", precision, size);
        char *last = digits.text + strcspn(digits.text, "e") - 1;
        if (strtod(digits.text, NULL) < size && *last != '9')
            ++*last;
        if (strtod(digits.text, NULL) == size)
            break;
    }
    return digits;
}

static void print_real(Builder *builder, Object real, const char *infinite, const char *unordered) {
    int32_t origin = real.origin;
    if (signbit(real.real) && !isnan(real.real))
        builder_add_text(builder, "-", origin);
    if (!isfinite(real.real)) {
        builder_add_text(builder, isnan(real.real) ? unordered : infinite, origin);
        return;
    }
    Digits digits = shortest(fabs(real.real));
    char *text = digits.text;
    int64_t count = (int64_t)strcspn(text, "e"), whole = strtol(text + count + 1, NULL, 10) + 1;
    if (whole < -3 || whole > 16) {
        builder_add_text(builder, text, origin);
        return;
    }
    if (count > 1) {
        text[1] = text[0];
        text++;
        count--;
    }
    int64_t before = whole < 0 ? 0 : whole < count ? whole : count;
    builder_add(builder, text, before, origin);
    builder_add_repeated(builder, '0', whole > 0 ? whole - before : 1, origin);
    builder_add_text(builder, ".", origin);
    builder_add_repeated(builder, '0', before == count ? 1 : -whole, origin);
    builder_add(builder, text + before, count - before, origin);
}

static void print_integer(Builder *builder, Object integer) {
    char text[24];
    snprintf(text, sizeof text, "%lld", (long long)integer.integer);
    builder_add_text(builder, text, integer.origin);
}

static const char *escape_common(int32_t code) {
    return code == '\\'   ? "\\\\"
           : code == '\n' ? "\\n"
           : code == '\r' ? "\\r"
           : code == '\t' ? "\\t"
                          : NULL;
}

static const char *escape_in_double_quotes(int32_t code, char room[16]) {
    if (escape_common(code) || (code >= ' ' && code <= '~'))
        return escape_common(code);
    const char *category = utf8proc_category_string(code);
    if (*category != 'C' && *category != 'Z')
        return NULL;
    snprintf(room, 16, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
    return room;
}

static const char *escape_in_single_quotes(int32_t code, char room[16]) {
    return code == '\'' ? "\\'" : escape_in_double_quotes(code, room);
}

static void print_quoted(Builder *builder, Object string, const char *quote, Escape *escape) {
    builder_add_text(builder, quote, string.origin);
    builder_add_escaped(builder, string, escape);
    builder_add_text(builder, quote, string.origin);
}

static void repr_string(Builder *builder, Object string) {
    const String *own = string.string;
    builder_add_text(builder, string.safe ? "Markup(" : "", ORIGIN_TEMPLATE);
    if (memchr(own->data, '\'', (size_t)own->bytes) && !memchr(own->data, '"', (size_t)own->bytes))
        print_quoted(builder, string, "\"", escape_in_double_quotes);
    else
        print_quoted(builder, string, "'", escape_in_single_quotes);
    builder_add_text(builder, string.safe ? ")" : "", ORIGIN_TEMPLATE);
}

static Status repr_container(Builder *builder, Object container, const char *brackets) {
    const List *list = container.list;
    if (!heap_enter(builder->heap))
        return heap_failure(builder->heap);
    Status status = OK;
    builder_add(builder, brackets, 1, container.origin);
    for (int64_t i = 0; i < list->count && status == OK; i++) {
        if (i > 0)
            builder_add_text(builder, container.kind == KIND_DICT && i % 2 ? ": " : ", ",
                             container.origin);
        status = heap_spend(builder->heap, 1) ? print_repr(builder, list->items[i])
                                              : heap_failure(builder->heap);
    }
    if (container.kind == KIND_TUPLE && list->count == 1)
        builder_add_text(builder, ",", container.origin);
    builder_add(builder, brackets + 1, 1, container.origin);
    heap_leave(builder->heap);
    return status;
}

Status print_repr(Builder *builder, Object object) {
    switch (object.kind) {
    case KIND_UNDEFINED:
    case KIND_NONE: builder_add_text(builder, object_type(object), object.origin); return OK;
    case KIND_BOOLEAN:
        builder_add_text(builder, object.integer ? "True" : "False", object.origin);
        return OK;
    case KIND_INTEGER: print_integer(builder, object); return OK;
    case KIND_REAL: print_real(builder, object, "inf", "nan"); return OK;
    case KIND_STRING: repr_string(builder, object); return OK;
    case KIND_LIST: return repr_container(builder, object, "[]");
    case KIND_TUPLE: return repr_container(builder, object, "()");
    case KIND_DICT: return repr_container(builder, object, "{}");
    default: return fail(ERROR_INPUT, "printing a %s is not supported", object_type(object));
    }
}

Status print_plain(Builder *builder, Object object) {
    if (object.kind == KIND_STRING)
        builder_add_string(builder, object);
    return object.kind == KIND_STRING || object.kind == KIND_UNDEFINED
               ? OK
               : print_repr(builder, object);
}

Status print_to_string(Heap *heap, Object object, Object *string) {
    Builder builder = {.heap = heap};
    if (object.kind != KIND_STRING)
        TRY(print_plain(&builder, object));
    *string = object.kind == KIND_STRING ? object : builder_finish(&builder);
    return OK;
}

static const char *escape_json(int32_t code, char room[16]) {
    if (code >= ' ' || escape_common(code))
        return code == '"' ? "\\\"" : escape_common(code);
    snprintf(room, 16, "\\u%04x", code);
    return code == '\b' ? "\\b" : code == '\f' ? "\\f" : room;
}

static const char *escape_json_ascii(int32_t code, char room[16]) {
    if (code <= '~')
        return escape_json(code, room);
    if (code < 0x10000)
        snprintf(room, 16, "\\u%04x", code);
    else
        snprintf(room, 16, "\\u%04x\\u%04x", 0xD800 + ((code - 0x10000) >> 10 & 0x3FF),
                 0xDC00 + (code & 0x3FF));
    return room;
}

static Status json_value(Builder *builder, Object object, const JsonStyle *style, int level);

static void json_line(Builder *builder, const JsonStyle *style, int level, int32_t origin) {
    if (!style->indent || !heap_spend(builder->heap, level))
        return;
    builder_add_text(builder, "\n", origin);
    for (int i = 0; i < level; i++)
        builder_add(builder, style->indent->data, style->indent->bytes, origin);
}

static void json_separator(Builder *builder, const String *given, const char *usual,
                           int32_t origin) {
    if (given)
        builder_add(builder, given->data, given->bytes, origin);
    else
        builder_add_text(builder, usual, origin);
}

static Status json_member(Builder *builder, const Object pair[2], const JsonStyle *style, int level,
                          int32_t origin) {
    const char *quote = pair[0].kind == KIND_STRING ? "" : "\"";
    if (pair[0].kind > KIND_STRING)
        return object_refuse(pair[0], "a key in JSON");
    builder_add_text(builder, quote, origin);
    TRY(json_value(builder, pair[0], style, level));
    builder_add_text(builder, quote, origin);
    json_separator(builder, style->colon, ": ", origin);
    return json_value(builder, pair[1], style, level);
}

static Status json_container(Builder *builder, Object container, const JsonStyle *style,
                             int level) {
    Heap *heap = builder->heap;
    const List *list = container.list;
    bool is_dict = container.kind == KIND_DICT;
    int64_t count = is_dict ? list->count / 2 : list->count, *order = NULL;
    if (is_dict && style->sorts)
        TRY(sequence_order(heap, list->items, 2, count, false, &order));
    builder_add_text(builder, is_dict ? "{" : "[", container.origin);
    for (int64_t i = 0; i < count; i++) {
        if (i > 0)
            json_separator(builder, style->comma, style->indent ? "," : ", ", container.origin);
        json_line(builder, style, level + 1, container.origin);
        TRY(is_dict ? json_member(builder, &list->items[2 * (order ? order[i] : i)], style,
                                  level + 1, container.origin)
                    : json_value(builder, list->items[i], style, level + 1));
    }
    if (count > 0)
        json_line(builder, style, level, container.origin);
    builder_add_text(builder, is_dict ? "}" : "]", container.origin);
    return OK;
}

static Status json_value(Builder *builder, Object object, const JsonStyle *style, int level) {
    if (!heap_enter(builder->heap))
        return heap_failure(builder->heap);
    Status status = OK;
    if (object.kind == KIND_NONE)
        builder_add_text(builder, "null", object.origin);
    else if (object.kind == KIND_BOOLEAN)
        builder_add_text(builder, object.integer ? "true" : "false", object.origin);
    else if (object.kind == KIND_INTEGER)
        print_integer(builder, object);
    else if (object.kind == KIND_REAL)
        print_real(builder, object, "Infinity", "NaN");
    else if (object.kind == KIND_STRING)
        print_quoted(builder, object, "\"", style->ascii ? escape_json_ascii : escape_json);
    else if (object.kind == KIND_LIST || object.kind == KIND_TUPLE || object.kind == KIND_DICT)
        status = json_container(builder, object, style, level);
    else
        status = object_refuse(object, "written as JSON");
    heap_leave(builder->heap);
    return status;
}

Status print_json(Builder *builder, Object object, const JsonStyle *style) {
    return json_value(builder, object, style, 0);
}
