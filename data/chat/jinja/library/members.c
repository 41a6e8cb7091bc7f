#include "data/chat/jinja/library/members.h"

#include "base/numbers.h"
#include "data/chat/jinja/library/string_methods.h"
#include "data/chat/jinja/values/sequences.h"

static Status get(const Call *call, Object *result) {
    TRY(object_check_hashable(call->heap, call->given[0]));
    *result = dict_get(call->heap, call->self.list, call->given[0]);
    if (result->kind == KIND_ABSENT)
        *result = call->given[1].kind == KIND_ABSENT ? OBJECT_NONE : call->given[1];
    return OK;
}

static Status view(const Call *call, Object *result) {
    *result = sequence_of_entries(call->heap, call->self.list, (EntryPart)call->builtin->variant,
                                  KIND_VIEW);
    return OK;
}

/* Nothing can change the original. */
static Status copy(const Call *call, Object *result) {
    *result = object_container(call->heap, call->self.kind);
    *result->list = *call->self.list;
    return OK;
}

static Status count_or_index(const Call *call, Object *result) {
    const List *list = call->self.list;
    bool counts = call->builtin->variant;
    *result = object_integer(0);
    for (int64_t i = 0; i < list->count && heap_spend(call->heap, 1); i++) {
        bool same = object_equals(call->heap, list->items[i], call->given[0]);
        if (same && !counts)
            return OK;
        result->integer += same == counts;
    }
    return counts ? OK : fail(ERROR_INPUT, "the value is not in the list");
}

static const Builtin dict_methods[] = {
    {"get", get, .required = 1, .parameters = {"key", "default"}, .is_positional = true},
    {"items", view, .variant = ENTRY_PAIRS},
    {"keys", view, .variant = ENTRY_KEYS},
    {"values", view, .variant = ENTRY_VALUES},
    {"copy", .run = copy},
    {0}};

static const Builtin list_methods[] = {
    {"copy", .run = copy},
    {"count", count_or_index, true, .required = 1, .parameters = {"value"}, .is_positional = true},
    {"index", count_or_index, false, .required = 1, .parameters = {"value"}, .is_positional = true},
    {0}};

/* Each list of names has a space before and after every name. */
typedef struct {
    const Builtin *methods;
    const char *missing; /* methods that are not implemented, and so fail when called */
    const char *hidden;  /* those that the sandbox leaves undefined */
    const char *refused; /* other attributes */
} Members;

#define NUMBER_MEMBERS                                                                             \
    {                                                                                              \
        .refused = " as_integer_ratio bit_count bit_length conjugate denominator from_bytes "      \
                   "fromhex hex imag is_integer numerator real to_bytes "                          \
    }

static const Members members[] = {
    [KIND_BOOLEAN] = NUMBER_MEMBERS,
    [KIND_INTEGER] = NUMBER_MEMBERS,
    [KIND_REAL] = NUMBER_MEMBERS,
    [KIND_STRING] = {string_methods,
                     .missing = " casefold center encode expandtabs format_map isascii isdecimal "
                                "isidentifier isnumeric isprintable istitle ljust maketrans rjust "
                                "swapcase translate zfill "},
    [KIND_LIST] = {list_methods, .hidden = " append clear extend insert pop remove reverse sort "},
    [KIND_TUPLE] = {.methods = list_methods + 1},
    [KIND_RANGE] = {list_methods + 1, .refused = " start step stop "},
    [KIND_VIEW] = {.refused = " isdisjoint mapping "},
    [KIND_GENERATOR] = {.refused = " close send throw gi_running gi_suspended gi_yieldfrom "},
    [KIND_DICT] = {dict_methods, " fromkeys ", .hidden = " clear pop popitem setdefault update "},
    [KIND_NAMESPACE] = {0},
};

static bool is_listed(const char *names, const String *name) {
    for (const char *end; names && (end = strchr(++names, ' ')); names = end)
        if (end - names == name->bytes && memcmp(names, name->data, (size_t)name->bytes) == 0)
            return true;
    return false;
}

static bool is_machinery(const String *name) {
    return name->bytes > 4 && memcmp(name->data, "__", 2) == 0 &&
           memcmp(name->data + name->bytes - 2, "__", 2) == 0;
}

bool member_is_dict_method(const String *name) {
    const Members *own = &members[KIND_DICT];
    return builtin_find(own->methods, name->data, name->bytes) || is_listed(own->missing, name) ||
           is_listed(own->hidden, name) || is_machinery(name);
}

static const char *name_of(Heap *heap, Object key) {
    return key.kind == KIND_STRING && key.string->bytes < 64
               ? heap_copy(heap, key.string->data, key.string->bytes)
               : NULL;
}

/* Absent where Python raises an AttributeError. */
static Status own_attribute(Heap *heap, Object object, Object name, Object *member) {
    const Members *own = &members[object.kind];
    const String *text = name.string;
    const Builtin *method =
        own->methods ? builtin_find(own->methods, text->data, text->bytes) : NULL;
    *member = (Object){0};
    if (method || is_listed(own->missing, text))
        *member = builtin_bound(heap, method ? method->name : name_of(heap, name), method, object);
    else if (is_listed(own->hidden, text) || is_machinery(text))
        *member = object_undefined(name_of(heap, name));
    else if (is_listed(own->refused, text) ||
             (object.safe && is_listed(" escape striptags unescape ", text)))
        return fail(ERROR_INPUT, "the attribute %s of a %s is not supported", name_of(heap, name),
                    object_type(object));
    else if (object.kind == KIND_NAMESPACE && (text->bytes == 0 || *text->data != '_'))
        *member = dict_get(heap, object.list, name);
    return OK;
}

static Status check_has_members(Object object) {
    if (object.kind == KIND_UNDEFINED)
        return object_refuse(object, "looked into");
    return object.kind < COUNT_OF(members)
               ? OK
               : fail(ERROR_INPUT, "looking into a %s is not supported here", object_type(object));
}

Status member_attribute(Heap *heap, Object object, Object name, Object *member) {
    TRY(check_has_members(object));
    TRY(own_attribute(heap, object, name, member));
    if (member->kind == KIND_ABSENT)
        *member = sequence_item(heap, object, name);
    if (member->kind == KIND_ABSENT)
        *member = object_undefined(name_of(heap, name));
    return OK;
}

Status member_item(Heap *heap, Object object, Object key, Object *member) {
    TRY(check_has_members(object));
    *member = sequence_item(heap, object, key);
    if (member->kind == KIND_ABSENT && key.kind == KIND_STRING)
        TRY(own_attribute(heap, object, key, member));
    if (member->kind == KIND_ABSENT)
        *member = object_undefined(name_of(heap, key));
    return OK;
}
