#include "data/chat/jinja/library/filters.h"

#include <ctype.h>

#include "data/chat/jinja/library/members.h"
#include "data/chat/jinja/library/number_filters.h"
#include "data/chat/jinja/library/predicates.h"
#include "data/chat/jinja/library/text_filters.h"
#include "data/chat/jinja/values/operators.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"
#include "data/chat/jinja/values/strings.h"

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };
enum { MAX_INDEX_DIGITS = 18 };

static const Object absent = {0};

static bool is_given(Object argument) {
    return argument.kind != KIND_ABSENT && argument.kind != KIND_NONE;
}

static Object split_at(Heap *heap, Object string, const char *separator) {
    return string_split(heap, string, &(String){.data = separator, .bytes = 1}, -1, SIDE_LEFT);
}

/* The keys in an attribute such as "function.arguments.0". */
static List path_of(Heap *heap, Object attribute) {
    List path = {0};
    if (attribute.kind == KIND_STRING)
        path = *split_at(heap, attribute, ".").list;
    else if (is_given(attribute))
        list_add(heap, &path, attribute);
    for (int64_t i = 0; attribute.kind == KIND_STRING && i < path.count; i++) {
        const String *key = path.items[i].string;
        int64_t index = 0, at = 0;
        while (at < key->bytes && at < MAX_INDEX_DIGITS && isdigit((unsigned char)key->data[at]))
            index = 10 * index + key->data[at++] - '0';
        if (at > 0 && at == key->bytes)
            path.items[i] = object_integer(index);
    }
    return path;
}

/* Each item's attribute, with `fallback` for whatever is undefined on the way, if it is given. */
static Status attributes_of(Heap *heap, const List *items, Object attribute, Object fallback,
                            List *found) {
    List path = path_of(heap, attribute);
    *found = (List){0};
    for (int64_t i = 0; i < items->count && heap_spend(heap, 1 + path.count); i++) {
        Object item = items->items[i];
        for (int64_t j = 0; j < path.count; j++) {
            TRY(member_item(heap, item, path.items[j], &item));
            if (item.kind == KIND_UNDEFINED && is_given(fallback))
                item = fallback;
        }
        list_add(heap, found, item);
    }
    return heap_check(heap);
}

static Status keys_of(Heap *heap, const List *items, Object attribute, Object case_sensitive,
                      List *keys) {
    TRY(attributes_of(heap, items, attribute, absent, keys));
    for (int64_t i = 0; i < keys->count && !object_is_true(case_sensitive) && !heap->trouble; i++)
        if (keys->items[i].kind == KIND_STRING)
            keys->items[i] = string_in_case(heap, keys->items[i], CASE_LOWER);
    return heap_check(heap);
}

static Object container_of(Heap *heap, Kind kind, List items) {
    Object container = object_container(heap, kind);
    *container.list = (List){.items = items.items, .count = items.count, .capacity = items.count};
    return container;
}

static Status or_default(const Call *call, Object *result) {
    bool lacks = call->self.kind == KIND_UNDEFINED ||
                 (object_is_true(call->given[1]) && !object_is_true(call->self));
    *result = !lacks                               ? call->self
              : call->given[0].kind != KIND_ABSENT ? call->given[0]
                                                   : object_text(call->heap, "");
    return OK;
}

static Status to_list(const Call *call, Object *result) {
    List items;
    TRY(sequence_items(call->heap, call->self, &items));
    *result = container_of(call->heap, KIND_LIST, items);
    return OK;
}

static Status first_or_last(const Call *call, Object *result) {
    List items;
    bool wants_last = call->builtin->variant == SIDE_RIGHT;
    if (wants_last && call->self.kind == KIND_GENERATOR)
        return object_refuse(call->self, "reversed");
    TRY(sequence_begin(call->heap, call->self, &items));
    *result = items.count ? items.items[wants_last ? items.count - 1 : 0]
                          : object_undefined("the item of an empty sequence");
    result->safe |= wants_last && call->self.safe && items.count;
    return OK;
}

static Status reverse(const Call *call, Object *result) {
    const Object bounds[] = {OBJECT_NONE, OBJECT_NONE, object_integer(-1)};
    Object sequence = call->self;
    if (sequence.kind != KIND_STRING)
        TRY(to_list(call, &sequence));
    TRY(sequence_slice(call->heap, sequence, bounds, result));
    if (sequence.kind != KIND_STRING && call->self.kind != KIND_GENERATOR)
        result->kind = KIND_GENERATOR;
    return OK;
}

static Status pairs(const Call *call, Object *result) {
    if (call->self.kind != KIND_DICT && call->self.kind != KIND_UNDEFINED)
        return object_refuse(call->self, "taken for a dict");
    *result =
        sequence_of_entries(call->heap, call->self.kind == KIND_DICT ? call->self.list : &(List){0},
                            ENTRY_PAIRS, KIND_GENERATOR);
    return OK;
}

static Status join(const Call *call, Object *result) {
    List items, parts;
    Builder text = {.heap = call->heap};
    Object separator = object_text(call->heap, "");
    if (call->given[0].kind != KIND_ABSENT)
        TRY(print_to_string(call->heap, call->given[0], &separator));
    TRY(sequence_items(call->heap, call->self, &items));
    TRY(attributes_of(call->heap, &items, call->given[1], absent, &parts));
    for (int64_t i = 0; i < parts.count; i++) {
        if (i > 0)
            builder_add_string(&text, separator);
        TRY(print_plain(&text, parts.items[i]));
    }
    *result = builder_finish(&text);
    return OK;
}

/* Python's versions differ in how they add up reals. */
static Status sum(const Call *call, Object *result) {
    List items, terms;
    TRY(sequence_items(call->heap, call->self, &items));
    TRY(attributes_of(call->heap, &items, call->given[0], absent, &terms));
    *result = call->given[1].kind == KIND_ABSENT ? object_integer(0) : call->given[1];
    if (result->kind == KIND_STRING)
        return object_refuse(*result, "summed");
    for (int64_t i = 0; i < terms.count && !call->heap->trouble; i++) {
        if (terms.items[i].kind == KIND_REAL)
            return fail(ERROR_INPUT, "on floats it is not supported");
        TRY(operator_apply(call->heap, OPERATOR_ADD, *result, terms.items[i], result));
    }
    return OK;
}

static Status sorted(Heap *heap, const List *items, const List *keys, Object reversed,
                     Object *result) {
    int64_t *order;
    TRY(sequence_order(heap, keys->items, 1, keys->count, object_is_true(reversed), &order));
    *result = object_container(heap, KIND_LIST);
    for (int64_t i = 0; i < keys->count; i++)
        list_add(heap, result->list, items->items[order[i]]);
    return OK;
}

/* An item's key is a list, with an entry for each attribute between commas. */
static Status sort(const Call *call, Object *result) {
    Heap *heap = call->heap;
    Object attribute = call->given[2];
    List attributes = attribute.kind == KIND_STRING ? *split_at(heap, attribute, ",").list
                                                    : (List){.items = &attribute, .count = 1};
    List items, keys = {0};
    TRY(sequence_items(heap, call->self, &items));
    for (int64_t i = 0; i < items.count && !heap->trouble; i++)
        list_add(heap, &keys, object_container(heap, KIND_LIST));
    for (int64_t j = 0; j < attributes.count; j++) {
        List column;
        TRY(keys_of(heap, &items, attributes.items[j], call->given[1], &column));
        for (int64_t i = 0; i < keys.count && i < column.count; i++)
            list_add(heap, keys.items[i].list, column.items[i]);
    }
    return sorted(heap, &items, &keys, call->given[0], result);
}

static Status sort_dict(const Call *call, Object *result) {
    const String *by = &(String){.data = "key", .bytes = 3};
    TRY(call_string(call, 1, &by));
    if (!string_equals(by, "key") && !string_equals(by, "value"))
        return fail(ERROR_INPUT, "it sorts by key or by value");
    if (call->self.kind != KIND_DICT)
        return object_refuse(call->self, "taken for a dict");
    const List *items =
        sequence_of_entries(call->heap, call->self.list, ENTRY_PAIRS, KIND_LIST).list;
    List keys;
    TRY(keys_of(call->heap, items, object_integer(string_equals(by, "value")), call->given[0],
                &keys));
    return sorted(call->heap, items, &keys, call->given[2], result);
}

static Status unique(const Call *call, Object *result) {
    Heap *heap = call->heap;
    List items, keys, seen = {0};
    TRY(sequence_begin(heap, call->self, &items));
    TRY(keys_of(heap, &items, call->given[1], call->given[0], &keys));
    *result = object_container(heap, KIND_GENERATOR);
    for (int64_t i = 0; i < keys.count; i++) {
        int64_t before = seen.count;
        TRY(object_check_hashable(heap, keys.items[i]));
        dict_set(heap, &seen, keys.items[i], OBJECT_NONE);
        if (seen.count > before)
            list_add(heap, result->list, items.items[i]);
    }
    return OK;
}

static Status extreme(const Call *call, Object *result) {
    List items, keys;
    TRY(sequence_items(call->heap, call->self, &items));
    TRY(keys_of(call->heap, &items, call->given[1], call->given[0], &keys));
    int64_t best = 0;
    for (int64_t i = 1; i < keys.count && !call->heap->trouble; i++) {
        Order order;
        TRY(sequence_compare(call->heap, keys.items[i], keys.items[best], &order));
        best = order == (Order)call->builtin->variant ? i : best;
    }
    *result = items.count ? items.items[best] : object_undefined("the item of an empty sequence");
    return OK;
}

/* Applies the filter or the test that the argument at `place` names, with the arguments after it.
 */
static Status apply_named(const Call *call, int place, bool is_test, const List *items,
                          List *results) {
    Arguments rest = *call->arguments;
    if (rest.positional.count <= place || rest.positional.items[place].kind != KIND_STRING)
        return fail(ERROR_INPUT, "it needs the name of a %s", is_test ? "test" : "filter");
    const String *name = rest.positional.items[place].string;
    const Builtin *builtin = is_test ? builtin_find(predicates, name->data, name->bytes)
                                     : filter_find(name->data, name->bytes);
    if (!builtin)
        return fail(ERROR_INPUT, "the %s %.*s is not supported", is_test ? "test" : "filter",
                    name->bytes < 40 ? (int)name->bytes : 40, name->data);
    rest.positional.items += place + 1;
    rest.positional.count -= place + 1;
    *results = (List){0};
    for (int64_t i = 0; i < items->count; i++) {
        Object made;
        TRY(builtin_call(call->heap, builtin, items->items[i], &rest, &made));
        list_add(call->heap, results, made);
    }
    return heap_check(call->heap);
}

static Status map(const Call *call, Object *result) {
    Heap *heap = call->heap;
    const List *named = &call->arguments->named;
    Object attribute = dict_get(heap, named, object_text(heap, "attribute"));
    Object fallback = dict_get(heap, named, object_text(heap, "default"));
    List items = {0};
    *result = object_container(heap, KIND_GENERATOR);
    if (!object_is_true(call->self))
        return OK;
    TRY(sequence_begin(heap, call->self, &items));
    if (call->arguments->positional.count > 0 || attribute.kind == KIND_ABSENT)
        return apply_named(call, 0, false, &items, result->list);
    if (named->count / 2 > 1 + (fallback.kind != KIND_ABSENT))
        return fail(ERROR_INPUT, "beside attribute= it takes only default=");
    return attributes_of(heap, &items, attribute, fallback, result->list);
}

static Status select_items(const Call *call, Object *result) {
    Heap *heap = call->heap;
    const List *positional = &call->arguments->positional;
    int place = call->builtin->variant & BY_ATTRIBUTE ? 1 : 0;
    List items, values, verdicts;
    *result = object_container(heap, KIND_GENERATOR);
    if (!object_is_true(call->self))
        return OK;
    if (positional->count < place)
        return fail(ERROR_INPUT, "it needs the name of an attribute");
    TRY(sequence_begin(heap, call->self, &items));
    TRY(attributes_of(heap, &items, place ? positional->items[0] : absent, absent, &values));
    verdicts = values;
    if (positional->count > place)
        TRY(apply_named(call, place, true, &values, &verdicts));
    for (int64_t i = 0; i < verdicts.count; i++)
        if (object_is_true(verdicts.items[i]) != (call->builtin->variant & REJECTS))
            list_add(heap, result->list, items.items[i]);
    return OK;
}

static const Builtin item_filters[] = {
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"list", .run = to_list},
    {"first", first_or_last, .variant = SIDE_LEFT},
    {"last", first_or_last, .variant = SIDE_RIGHT},
    {"reverse", .run = reverse},
    {"items", .run = pairs},
    {"join", join, .parameters = {"d", "attribute"}},
    {"sum", sum, .parameters = {"attribute", "start"}},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_dict, .parameters = {"case_sensitive", "by", "reverse"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {"min", extreme, ORDER_LESS, .parameters = {"case_sensitive", "attribute"}},
    {"max", extreme, ORDER_GREATER, .parameters = {"case_sensitive", "attribute"}},
    {"map", map, .is_variadic = true},
    {"select", select_items, .is_variadic = true},
    {"reject", select_items, REJECTS, .is_variadic = true},
    {"selectattr", select_items, BY_ATTRIBUTE, .is_variadic = true},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECTS, .is_variadic = true},
    {0}};

const Builtin *filter_find(const char *name, int64_t bytes) {
    const Builtin *found = builtin_find(item_filters, name, bytes);
    found = found ? found : builtin_find(text_filters, name, bytes);
    return found ? found : builtin_find(number_filters, name, bytes);
}
