#include "data/chat/jinja/library/globals.h"

#include <time.h>

#include "base/numbers.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"

/* The sandbox's own limit. */
enum { MAX_RANGE = 100000 };
enum { MAX_SHOWN_BYTES = 1000 };

static Status range(const Call *call, Object *result) {
    int64_t start = 0, stop = 0, step = 1;
    bool has_start = call->given[1].kind != KIND_ABSENT;
    TRY(call_integer(call, 0, has_start ? &start : &stop));
    TRY(call_integer(call, 1, &stop));
    TRY(call_integer(call, 2, &step));
    if (step == 0)
        return fail(ERROR_INPUT, "the step is 0");
    *result = object_container(call->heap, KIND_RANGE);
    for (int64_t at = start; (step > 0 ? at < stop : at > stop) && heap_spend(call->heap, 1);) {
        if (result->list->count == MAX_RANGE)
            return fail(ERROR_INPUT, "the sandbox allows at most %d items", MAX_RANGE);
        list_add(call->heap, result->list, object_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return OK;
}

static Status add_entries(Heap *heap, Object source, List *dict) {
    List entries;
    if (source.kind == KIND_UNDEFINED)
        return object_refuse(source, "taken for a dict");
    if (source.kind == KIND_DICT)
        source = sequence_of_entries(heap, source.list, ENTRY_PAIRS, KIND_LIST);
    TRY(sequence_items(heap, source, &entries));
    for (int64_t i = 0; i < entries.count; i++) {
        List pair;
        TRY(sequence_items(heap, entries.items[i], &pair));
        if (pair.count != 2)
            return fail(ERROR_INPUT, "an entry is not a pair");
        TRY(object_check_hashable(heap, pair.items[0]));
        dict_set(heap, dict, pair.items[0], pair.items[1]);
    }
    return OK;
}

static Status make_mapping(const Call *call, Object *result) {
    const List *positional = &call->arguments->positional, *named = &call->arguments->named;
    *result = object_container(call->heap, (Kind)call->builtin->variant);
    if (positional->count > 1)
        return fail(ERROR_INPUT, "it takes at most one argument without a name");
    if (positional->count == 1)
        TRY(add_entries(call->heap, positional->items[0], result->list));
    for (int64_t i = 0; i < named->count; i += 2)
        dict_set(call->heap, result->list, named->items[i], named->items[i + 1]);
    return OK;
}

static Status raise_exception(const Call *call, Object *result) {
    TRY(print_to_string(call->heap, call->given[0], result));
    return fail(ERROR_INPUT, "%.*s", (int)min64(result->string->bytes, MAX_SHOWN_BYTES),
                result->string->data);
}

/* Python writes %f, %z and %Z itself, and leaves the rest to the C library. */
static Status format_date(const Call *call, Object *result) {
    const String *format = &(String){0};
    struct tm date = {0};
    Builder text = {.heap = call->heap};
    TRY(call_string(call, 0, &format));
    gmtime_r(&(time_t){call->self.integer}, &date);
    for (int64_t at = 0; at < format->bytes && heap_spend(call->heap, 1); at++) {
        if (format->data[at] != '%') {
            builder_add(&text, format->data + at, 1, ORIGIN_TEMPLATE);
            continue;
        }
        char directive[4] = "%", field[64];
        int length = 1;
        if (at + 1 < format->bytes && format->data[at + 1] == '-')
            directive[length++] = format->data[++at];
        char letter = directive[length] = at + 1 < format->bytes ? format->data[++at] : '\0';
        if (!letter ||
            !strchr(length == 1 ? "%ABCDFGHIMRSTUVWXYZabcdefghjklmnprtuwxyz" : "HIMSdejmy", letter))
            return fail(ERROR_INPUT, "the directive %s is not supported", directive);
        if (letter == 'f')
            builder_add_text(&text, "000000", ORIGIN_TEMPLATE);
        else if (letter != 'z' && letter != 'Z')
            builder_add(&text, field, (int64_t)strftime(field, sizeof field, directive, &date),
                        ORIGIN_TEMPLATE);
    }
    *result = builder_finish(&text);
    return OK;
}

static const Builtin globals[] = {
    {"range", range, .required = 1, .parameters = {"start", "stop", "step"}, .is_positional = true},
    {"dict", make_mapping, KIND_DICT, .is_variadic = true},
    {"namespace", make_mapping, KIND_NAMESPACE, .is_variadic = true},
    {"raise_exception", raise_exception, .required = 1, .parameters = {"message"}},
    {"strftime_now", format_date, .required = 1, .parameters = {"format"}},
    {.name = "cycler"},
    {.name = "joiner"},
    {.name = "lipsum"},
    {0}};

Object global_named(Heap *heap, const char *name, int64_t now) {
    const Builtin *found = builtin_find(globals, name, (int64_t)strlen(name));
    return found ? builtin_bound(heap, name, found->run ? found : NULL, object_integer(now))
                 : object_undefined(name);
}
