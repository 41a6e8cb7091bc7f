#include "data/chat/jinja/library/number_filters.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/unicode.h"
#include "data/chat/jinja/values/operators.h"
#include "data/chat/jinja/values/sequences.h"
#include "data/chat/jinja/values/strings.h"

static Status length(const Call *call, Object *result) {
    *result = object_integer(0);
    return sequence_length(call->heap, call->self, &result->integer);
}

/* Gives the text as C's functions read it, or "" where Python would see no number. */
static Status number_text(Heap *heap, Object string, const char **text) {
    const String *own = string_strip(heap, string, NULL, SIDE_BOTH).string;
    char *kept = heap_take(heap, own->bytes + 1), *end = kept;
    *text = "";
    if (own->bytes < string.string->bytes)
        for (int separator = 0x1C; separator <= 0x1F; separator++)
            if (memchr(string.string->data, separator, (size_t)string.string->bytes))
                return OK;
    for (int64_t at = 0; at < own->bytes;) {
        int32_t code = utf8_next(own->data, &at);
        if (code >= 0x80 && utf8proc_category(code) == UTF8PROC_CATEGORY_ND)
            return fail(ERROR_INPUT, "digits that are not ASCII are not supported");
        if (code == '_' && end > kept && isdigit(end[-1]) && at < own->bytes &&
            isdigit((unsigned char)own->data[at]))
            continue;
        if (code <= ' ' || code >= 0x80 || strchr("xX(", code))
            return OK;
        *end++ = (char)code;
    }
    *end = '\0';
    *text = kept;
    return OK;
}

/* Absent for what is no number. */
static Status read_number(Heap *heap, Object object, bool may_be_whole, Object *number) {
    *number = object_is_number(object) ? object : (Object){0};
    if (object.kind == KIND_UNDEFINED)
        return object_refuse(object, "made a number");
    if (object.kind != KIND_STRING)
        return OK;
    const char *text;
    char *end;
    TRY(number_text(heap, object, &text));
    errno = 0;
    Object read = object_integer(strtoll(text, &end, 10));
    if (*end || errno || !may_be_whole)
        read = object_real(strtod(text, &end));
    if (*text && !*end)
        *number = read;
    return OK;
}

static Status to_integer(const Call *call, Object *result) {
    Object number;
    TRY(read_number(call->heap, call->self, true, &number));
    if (number.kind == KIND_ABSENT || (number.kind == KIND_REAL && isnan(number.real))) {
        *result = call->given[0].kind == KIND_ABSENT ? object_integer(0) : call->given[0];
        return OK;
    }
    if (number.kind == KIND_REAL && fabs(number.real) >= 0x1p63)
        return fail(ERROR_INPUT, "integers of over 64 bits are not supported");
    *result = object_integer(number.kind == KIND_REAL ? (int64_t)number.real : number.integer);
    result->origin = call->self.origin;
    return OK;
}

static Status to_real(const Call *call, Object *result) {
    Object number;
    TRY(read_number(call->heap, call->self, false, &number));
    if (number.kind == KIND_ABSENT) {
        *result = call->given[0].kind == KIND_ABSENT ? object_real(0) : call->given[0];
        return OK;
    }
    *result = object_real(object_as_real(number));
    result->origin = call->self.origin;
    return OK;
}

static Status absolute(const Call *call, Object *result) {
    Object number = call->self;
    if (!object_is_number(number))
        return object_refuse(number, "made positive");
    bool is_negative = number.kind == KIND_REAL ? signbit(number.real) : number.integer < 0;
    return operator_apply(call->heap, OPERATOR_MULTIPLY, number,
                          object_integer(is_negative ? -1 : 1), result);
}

/* printf() rounds the exact value to the nearest, and a tie to even, as Python does. */
static Status round_number(const Call *call, Object *result) {
    int64_t precision = 0;
    TRY(call_integer(call, 0, &precision));
    if (!object_is_number(call->self))
        return object_refuse(call->self, "rounded");
    if (precision < 0 || precision > 100)
        return fail(ERROR_INPUT, "a precision of %lld is not supported", (long long)precision);
    char *text = memory_format("%.*f", (int)precision, object_as_real(call->self));
    *result = call->self.kind == KIND_REAL ? object_real(strtod(text, NULL))
                                           : object_integer(call->self.integer);
    free(text);
    return OK;
}

const Builtin number_filters[] = {{"length", .run = length},
                                  {"count", .run = length},
                                  {"int", to_integer, .parameters = {"default"}},
                                  {"float", to_real, .parameters = {"default"}},
                                  {"abs", .run = absolute},
                                  {"round", round_number, .parameters = {"precision"}},
                                  {0}};
