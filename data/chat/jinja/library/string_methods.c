#include "data/chat/jinja/library/string_methods.h"

#include <ctype.h>

#include "base/unicode.h"
#include "data/chat/jinja/values/formatting.h"
#include "data/chat/jinja/values/sequences.h"
#include "data/chat/jinja/values/strings.h"

enum { FIND_LAST = 1, FIND_OR_FAIL = 2 };
enum { IS_DIGIT, IS_ALPHA, IS_ALNUM, IS_LOWER, IS_UPPER, IS_SPACE };

Status string_method_strip(const Call *call, Object *result) {
    const String *characters = NULL;
    TRY(call_string_or_none(call, 0, &characters));
    *result = string_strip(call->heap, call->self, characters, (Sides)call->builtin->variant);
    return OK;
}

Status string_method_case(const Call *call, Object *result) {
    *result = string_in_case(call->heap, call->self, (Case)call->builtin->variant);
    return OK;
}

static Status split(const Call *call, Object *result) {
    const String *separator = NULL;
    int64_t count = -1;
    TRY(call_string_or_none(call, 0, &separator));
    TRY(call_integer(call, 1, &count));
    if (separator && separator->bytes == 0)
        return fail(ERROR_INPUT, "the separator is empty");
    *result = string_split(call->heap, call->self, separator, count, (Sides)call->builtin->variant);
    return OK;
}

static Status split_lines(const Call *call, Object *result) {
    *result = string_lines(call->heap, call->self, object_is_true(call->given[0]));
    return OK;
}

static Status partition(const Call *call, Object *result) {
    Heap *heap = call->heap;
    const String *own = call->self.string, *separator = &(String){0};
    TRY(call_string(call, 0, &separator));
    if (separator->bytes == 0)
        return fail(ERROR_INPUT, "the separator is empty");
    bool forward = call->builtin->variant == SIDE_LEFT;
    int64_t at = forward ? string_find(heap, own, separator, 0)
                         : string_find_last(heap, own, separator, own->bytes);
    int64_t start = at >= 0 ? at : forward ? own->bytes : 0;
    int64_t cuts[] = {0, start, at >= 0 ? at + separator->bytes : start, own->bytes};
    *result = object_container(heap, KIND_TUPLE);
    for (int i = 0; i < 3; i++)
        list_add(heap, result->list, string_part(heap, call->self, cuts[i], cuts[i + 1]));
    return OK;
}

static Status has_affix(const Call *call, Object affix, bool *has) {
    if (affix.kind != KIND_STRING)
        return object_refuse(affix, "the start or the end of a string");
    const String *own = call->self.string, *part = affix.string;
    int64_t at = call->builtin->variant == SIDE_LEFT ? 0 : own->bytes - part->bytes;
    *has = part->bytes <= own->bytes && heap_spend(call->heap, 1 + part->bytes / BYTES_PER_STEP) &&
           memcmp(own->data + at, part->data, (size_t)part->bytes) == 0;
    return OK;
}

static Status starts_or_ends(const Call *call, Object *result) {
    Object given = call->given[0];
    List affixes = given.kind == KIND_TUPLE ? *given.list : (List){.items = &given, .count = 1};
    bool has = false;
    for (int64_t i = 0; i < affixes.count && !has; i++)
        TRY(has_affix(call, affixes.items[i], &has));
    *result = object_boolean(has);
    return OK;
}

static Status remove_affix(const Call *call, Object *result) {
    bool has;
    TRY(has_affix(call, call->given[0], &has));
    int64_t cut = has ? call->given[0].string->bytes : 0, bytes = call->self.string->bytes;
    *result = call->builtin->variant == SIDE_LEFT
                  ? string_part(call->heap, call->self, cut, bytes)
                  : string_part(call->heap, call->self, 0, bytes - cut);
    return OK;
}

static Status find(const Call *call, Object *result) {
    Heap *heap = call->heap;
    const String *own = call->self.string, *part = &(String){.data = ""};
    int64_t start = 0, length = string_length(heap, own, own->bytes);
    TRY(call_string(call, 0, &part));
    TRY(call_integer(call, 1, &start));
    int64_t from = string_offset(heap, own, start < 0 ? start + length : start);
    int64_t at = call->builtin->variant & FIND_LAST ? string_find_last(heap, own, part, own->bytes)
                                                    : string_find(heap, own, part, from);
    bool found = at >= from && start <= length;
    *result = object_integer(found ? string_length(heap, own, at) : -1);
    return !found && call->builtin->variant & FIND_OR_FAIL
               ? fail(ERROR_INPUT, "the substring is not found")
               : OK;
}

static Status count(const Call *call, Object *result) {
    const String *own = call->self.string, *part = &(String){0};
    TRY(call_string(call, 0, &part));
    *result = object_integer(part->bytes ? 0 : string_length(call->heap, own, own->bytes) + 1);
    for (int64_t at = 0; part->bytes && (at = string_find(call->heap, own, part, at)) >= 0;
         at += part->bytes)
        result->integer++;
    return OK;
}

static Status refuse_markup(const Call *call) {
    return call->self.safe ? fail(ERROR_INPUT, "on a safe string it is not supported") : OK;
}

static Status replace(const Call *call, Object *result) {
    const String *old = NULL, *with = NULL;
    int64_t times = -1;
    TRY(refuse_markup(call));
    TRY(call_string(call, 0, &old));
    TRY(call_string(call, 1, &with));
    TRY(call_integer(call, 2, &times));
    *result = string_replace(call->heap, call->self, old, call->given[1], times);
    return OK;
}

static Status join(const Call *call, Object *result) {
    List items;
    Builder text = {.heap = call->heap};
    TRY(refuse_markup(call));
    TRY(sequence_items(call->heap, call->given[0], &items));
    for (int64_t i = 0; i < items.count; i++) {
        if (items.items[i].kind != KIND_STRING)
            return object_refuse(items.items[i], "joined");
        if (i > 0)
            builder_add_string(&text, call->self);
        builder_add_string(&text, items.items[i]);
    }
    *result = builder_finish(&text);
    return OK;
}

static Status format(const Call *call, Object *result) {
    TRY(refuse_markup(call));
    return formatting_braces(call->heap, call->self, &call->arguments->positional,
                             &call->arguments->named, result);
}

static Status refuse_beyond_ascii(const Call *call) {
    const String *own = call->self.string;
    heap_spend(call->heap, own->bytes / BYTES_PER_STEP);
    return ascii_end(own->data, 0, own->bytes) < own->bytes
               ? fail(ERROR_INPUT, "on text that is not ASCII it is not supported")
               : OK;
}

static Status is_of_class(const Call *call, Object *result) {
    const String *own = call->self.string;
    int class = call->builtin->variant;
    if (class != IS_SPACE)
        TRY(refuse_beyond_ascii(call));
    bool any = false, all = true;
    for (int64_t at = 0; at < own->bytes && all && heap_spend(call->heap, 1);) {
        int32_t code = utf8_next(own->data, &at);
        bool belongs = class == IS_SPACE   ? string_is_space(code)
                       : class == IS_DIGIT ? isdigit(code)
                       : class == IS_ALPHA ? isalpha(code)
                       : class == IS_ALNUM ? isalnum(code)
                       : class == IS_LOWER ? islower(code)
                                           : isupper(code);
        any |= belongs;
        all = belongs || ((class == IS_LOWER || class == IS_UPPER) && !isalpha(code));
    }
    *result = object_boolean(any && all);
    return OK;
}

static Status title(const Call *call, Object *result) {
    TRY(refuse_beyond_ascii(call));
    String *titled = HEAP_NEW(call->heap, String, 1);
    *titled = *call->self.string;
    unsigned char *text = (unsigned char *)heap_copy(call->heap, titled->data, titled->bytes);
    for (int64_t i = 0; i < titled->bytes; i++)
        text[i] =
            (unsigned char)(i > 0 && isalpha(text[i - 1]) ? tolower(text[i]) : toupper(text[i]));
    titled->data = (char *)text;
    *result = call->self;
    result->string = titled;
    return OK;
}

#define BY_PLACE(count, ...) .required = (count), .parameters = {__VA_ARGS__}, .is_positional = true

const Builtin string_methods[] = {
    {"split", split, SIDE_LEFT, .parameters = {"sep", "maxsplit"}},
    {"rsplit", split, SIDE_RIGHT, .parameters = {"sep", "maxsplit"}},
    {"splitlines", split_lines, .parameters = {"keepends"}},
    {"strip", string_method_strip, SIDE_BOTH, BY_PLACE(0, "chars")},
    {"lstrip", string_method_strip, SIDE_LEFT, BY_PLACE(0, "chars")},
    {"rstrip", string_method_strip, SIDE_RIGHT, BY_PLACE(0, "chars")},
    {"startswith", starts_or_ends, SIDE_LEFT, BY_PLACE(1, "prefix")},
    {"endswith", starts_or_ends, SIDE_RIGHT, BY_PLACE(1, "suffix")},
    {"removeprefix", remove_affix, SIDE_LEFT, BY_PLACE(1, "prefix")},
    {"removesuffix", remove_affix, SIDE_RIGHT, BY_PLACE(1, "suffix")},
    {"partition", partition, SIDE_LEFT, BY_PLACE(1, "sep")},
    {"rpartition", partition, SIDE_RIGHT, BY_PLACE(1, "sep")},
    {"find", find, BY_PLACE(1, "sub", "start")},
    {"rfind", find, FIND_LAST, BY_PLACE(1, "sub", "start")},
    {"index", find, FIND_OR_FAIL, BY_PLACE(1, "sub", "start")},
    {"rindex", find, FIND_LAST | FIND_OR_FAIL, BY_PLACE(1, "sub", "start")},
    {"count", count, BY_PLACE(1, "sub")},
    {"replace", replace, BY_PLACE(2, "old", "new", "count")},
    {"join", join, BY_PLACE(1, "iterable")},
    {"format", format, .is_variadic = true},
    {"lower", string_method_case, .variant = CASE_LOWER},
    {"upper", string_method_case, .variant = CASE_UPPER},
    {"capitalize", string_method_case, .variant = CASE_CAPITAL},
    {"title", .run = title},
    {"isdigit", is_of_class, .variant = IS_DIGIT},
    {"isalpha", is_of_class, .variant = IS_ALPHA},
    {"isalnum", is_of_class, .variant = IS_ALNUM},
    {"islower", is_of_class, .variant = IS_LOWER},
    {"isupper", is_of_class, .variant = IS_UPPER},
    {"isspace", is_of_class, .variant = IS_SPACE},
    {0}};
