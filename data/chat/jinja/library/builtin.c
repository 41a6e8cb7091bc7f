#include "data/chat/jinja/library/builtin.h"

#include "data/chat/jinja/values/printing.h"

const Builtin *builtin_find(const Builtin *table, const char *name, int64_t bytes) {
    for (; table->name && bytes > 0; table++)
        if (*table->name == *name &&
            string_equals(&(String){.data = name, .bytes = bytes}, table->name))
            return table;
    return NULL;
}

static Status bind_parameters(Call *call) {
    const Builtin *builtin = call->builtin;
    const List *positional = &call->arguments->positional, *named = &call->arguments->named;
    int count = 0;
    while (count < BUILTIN_MAX_PARAMETERS && builtin->parameters[count])
        count++;
    if (positional->count > count)
        return fail(ERROR_INPUT, "more than %d arguments are not supported", count);
    for (int i = 0; i < positional->count; i++)
        call->given[i] = positional->items[i];
    for (int64_t i = 0; i < named->count; i += 2) {
        const String *name = named->items[i].string;
        int place = 0;
        while (place < count && !string_equals(name, builtin->parameters[place]))
            place++;
        if (builtin->is_positional || place == count || call->given[place].kind != KIND_ABSENT)
            return fail(ERROR_INPUT, "the argument %.*s= is not supported here", (int)name->bytes,
                        name->data);
        call->given[place] = named->items[i + 1];
    }
    for (int i = 0; i < builtin->required; i++)
        if (call->given[i].kind == KIND_ABSENT)
            return fail(ERROR_INPUT, "the argument %s is missing", builtin->parameters[i]);
    return OK;
}

Status builtin_call(Heap *heap, const Builtin *builtin, Object self, const Arguments *arguments,
                    Object *result) {
    Call call = {.heap = heap, .builtin = builtin, .self = self, .arguments = arguments};
    if (!heap_enter(heap))
        return heap_failure(heap);
    Status status = builtin->is_variadic ? OK : bind_parameters(&call);
    if (status == OK && builtin->takes_text)
        status = print_to_string(heap, self, &call.self);
    if (status == OK)
        status = builtin->run(&call, result);
    heap_leave(heap);
    return heap->trouble  ? heap_failure(heap)
           : status == OK ? OK
                          : error_context(status, "%s", builtin->name);
}

Object builtin_bound(Heap *heap, const char *name, const Builtin *builtin, Object self) {
    Function *function = HEAP_NEW(heap, Function, 1);
    *function = (Function){name, builtin, self};
    return (Object){.kind = KIND_FUNCTION, .function = function};
}

static Status refuse_type(const Call *call, int place, const char *wanted) {
    return fail(ERROR_INPUT, "the argument %s is of type %s, not %s",
                call->builtin->parameters[place], object_type(call->given[place]), wanted);
}

Status call_integer(const Call *call, int place, int64_t *value) {
    Object given = call->given[place];
    if (object_is_whole(given))
        *value = given.integer;
    return object_is_whole(given) || given.kind == KIND_ABSENT ? OK
                                                               : refuse_type(call, place, "int");
}

Status call_string(const Call *call, int place, const String **value) {
    Object given = call->given[place];
    if (given.kind == KIND_STRING)
        *value = given.string;
    return given.kind == KIND_STRING || given.kind == KIND_ABSENT ? OK
                                                                  : refuse_type(call, place, "str");
}

Status call_string_or_none(const Call *call, int place, const String **value) {
    return call->given[place].kind == KIND_NONE ? OK : call_string(call, place, value);
}
