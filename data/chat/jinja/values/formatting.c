#include "data/chat/jinja/values/formatting.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/strings.h"

enum { MAX_FLAGS = 4, MAX_WIDTH = 999 };

typedef struct {
    char flags[MAX_FLAGS + 1];
    int width, precision; /* the second is -1 if there is none */
    char letter;
} Conversion;

static char peek(const String *pattern, int64_t at) {
    return at < pattern->bytes ? pattern->data[at] : '\0';
}

static int read_number(const String *pattern, int64_t *at) {
    int number = 0;
    while (isdigit((unsigned char)peek(pattern, *at)) && number <= MAX_WIDTH / 10)
        number = 10 * number + pattern->data[(*at)++] - '0';
    return number;
}

static Status read_conversion(const String *pattern, int64_t *at, Conversion *conversion) {
    *conversion = (Conversion){.precision = -1};
    for (int i = 0; i < MAX_FLAGS && peek(pattern, *at) && strchr("-+ 0", peek(pattern, *at)); i++)
        conversion->flags[i] = pattern->data[(*at)++];
    conversion->width = read_number(pattern, at);
    if (peek(pattern, *at) == '.') {
        ++*at;
        conversion->precision = read_number(pattern, at);
    }
    char letter = conversion->letter = peek(pattern, (*at)++);
    if (!letter || !strchr(conversion->precision < 0 ? "srdiefg" : "srefg", letter))
        return fail(ERROR_INPUT,
                    "of %% formats, only %%s, %%r, %%d, %%e, %%f and %%g are supported");
    return OK;
}

static Status convert_text(Builder *builder, const Conversion *conversion, Object value) {
    Heap *heap = builder->heap;
    Builder own = {.heap = heap};
    TRY(conversion->letter == 'r' ? print_repr(&own, value) : print_plain(&own, value));
    Object text = builder_finish(&own);
    if (conversion->precision >= 0)
        text = string_part(heap, text, 0, string_offset(heap, text.string, conversion->precision));
    int64_t padding = conversion->width - string_length(heap, text.string, text.string->bytes);
    bool pads_after = strchr(conversion->flags, '-');
    builder_add_repeated(builder, ' ', pads_after ? 0 : padding, ORIGIN_TEMPLATE);
    builder_add_string(builder, text);
    builder_add_repeated(builder, ' ', pads_after ? padding : 0, ORIGIN_TEMPLATE);
    return OK;
}

static Status convert_number(Builder *builder, const Conversion *conversion, Object value) {
    if (!object_is_number(value))
        return object_refuse(value, "formatted as a number");
    if (!isfinite(object_as_real(value)))
        return fail(ERROR_INPUT, "formatting an infinity or a NaN is not supported");
    bool is_whole = conversion->letter == 'd' || conversion->letter == 'i';
    char format[16];
    snprintf(format, sizeof format, "%%%s*.*L%c", conversion->flags,
             is_whole ? 'f' : conversion->letter);
    /* Adding zero takes the sign from a fraction that was cut to nothing. */
    char *text = memory_format(format, conversion->width, is_whole ? 0 : conversion->precision,
                               is_whole ? truncl(object_as_exact(value)) + 0.0L
                                        : (long double)object_as_real(value));
    builder_add_text(builder, text, value.origin);
    free(text);
    return OK;
}

Status formatting_percent(Heap *heap, Object pattern, Object values, Object *result) {
    if (pattern.safe)
        return fail(ERROR_INPUT, "formatting with a safe string is not supported");
    const String *own = pattern.string;
    List given = values.kind == KIND_TUPLE ? *values.list : (List){.items = &values, .count = 1};
    Builder builder = {.heap = heap};
    int64_t used = 0, done = 0;
    for (int64_t at;
         (at = string_find(heap, own, &(String){.data = "%", .bytes = 1}, done)) >= 0;) {
        bool is_doubled = peek(own, at + 1) == '%';
        builder_add_part(&builder, pattern, done, at + is_doubled);
        done = at + 1 + is_doubled;
        if (is_doubled)
            continue;
        Conversion conversion;
        TRY(read_conversion(own, &done, &conversion));
        if (used == given.count)
            return fail(ERROR_INPUT, "a %% format has too few values");
        TRY(strchr("sr", conversion.letter)
                ? convert_text(&builder, &conversion, given.items[used++])
                : convert_number(&builder, &conversion, given.items[used++]));
    }
    /* Python takes what can be subscripted for a mapping, of which nothing need be used. */
    bool may_be_unused = values.kind == KIND_DICT || values.kind == KIND_LIST ||
                         values.kind == KIND_RANGE || values.kind == KIND_UNDEFINED;
    if (used < given.count && !may_be_unused)
        return fail(ERROR_INPUT, "a %% format has too many values");
    builder_add_part(&builder, pattern, done, own->bytes);
    *result = builder_finish(&builder);
    return OK;
}

typedef struct {
    const List *positional, *named;
    int64_t next; /* for {} */
    bool numbered;
} Fields;

static Status field_value(Heap *heap, Fields *fields, Object field, Object *value) {
    const String *name = field.string;
    int64_t digits = 0, index = name->bytes == 0 ? fields->next++ : read_number(name, &digits);
    fields->numbered |= digits > 0;
    if (fields->numbered && fields->next > 0)
        return fail(ERROR_INPUT, "format() has both {} and numbered fields");
    if (digits < name->bytes)
        *value = dict_get(heap, fields->named, field);
    else
        *value = index < fields->positional->count ? fields->positional->items[index] : (Object){0};
    return value->kind == KIND_ABSENT ? fail(ERROR_INPUT, "format() has no value for {%.*s}",
                                             (int)min64(name->bytes, 40), name->data)
                                      : OK;
}

Status formatting_braces(Heap *heap, Object pattern, const List *positional, const List *named,
                         Object *result) {
    const String *own = pattern.string;
    Fields fields = {.positional = positional, .named = named};
    Builder builder = {.heap = heap};
    int64_t done = 0;
    for (int64_t at = 0; at < own->bytes && !heap->trouble; at++) {
        char brace = own->data[at];
        if (brace != '{' && brace != '}')
            continue;
        bool is_doubled = peek(own, at + 1) == brace;
        builder_add_part(&builder, pattern, done, at + is_doubled);
        int64_t start = ++at;
        while (!is_doubled && (isalnum((unsigned char)peek(own, at)) || peek(own, at) == '_'))
            at++;
        done = at + 1;
        if (is_doubled)
            continue;
        if (brace != '{' || peek(own, at) != '}')
            return fail(ERROR_INPUT, "of format()'s fields, only {}, {0} and {name} are supported");
        Object value;
        TRY(field_value(heap, &fields, string_part(heap, pattern, start, at), &value));
        TRY(print_plain(&builder, value));
    }
    builder_add_part(&builder, pattern, done, own->bytes);
    *result = builder_finish(&builder);
    return OK;
}
