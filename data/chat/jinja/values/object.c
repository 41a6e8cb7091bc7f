#include "data/chat/jinja/values/object.h"

Object object_string(Heap *heap, const char *data, int64_t bytes, int32_t origin) {
    String *string = HEAP_NEW(heap, String, 1);
    *string = (String){.data = data, .bytes = bytes};
    return (Object){.kind = KIND_STRING, .origin = origin, .string = string};
}

Object object_text(Heap *heap, const char *text) {
    return object_string(heap, text, (int64_t)strlen(text), ORIGIN_TEMPLATE);
}

Object object_container(Heap *heap, Kind kind) {
    List *list = HEAP_NEW(heap, List, 1);
    *list = (List){0};
    return (Object){.kind = kind, .list = list};
}

static bool reserve(Heap *heap, List *list, int64_t more) {
    if (list->count + more <= list->capacity)
        return true;
    int64_t capacity = 2 * list->count + 2 + more;
    if (!heap_affords(heap, capacity, sizeof(Object)))
        return false;
    Object *items = HEAP_NEW(heap, Object, capacity);
    if (list->count > 0)
        memcpy(items, list->items, (size_t)list->count * sizeof *items);
    list->items = items;
    list->capacity = capacity;
    return true;
}

void list_add(Heap *heap, List *list, Object item) {
    if (reserve(heap, list, 1))
        list->items[list->count++] = item;
}

static void add_two(Heap *heap, List *list, Object first, Object second) {
    if (!reserve(heap, list, 2))
        return;
    list->items[list->count++] = first;
    list->items[list->count++] = second;
}

Object object_pair(Heap *heap, Object first, Object second) {
    Object pair = object_container(heap, KIND_TUPLE);
    add_two(heap, pair.list, first, second);
    return pair;
}

static Object container_from_json(Heap *heap, const json_t *value, int32_t origin) {
    Object made = object_container(heap, json_is_array(value) ? KIND_LIST : KIND_DICT);
    if (!heap_enter(heap))
        return made;
    for (size_t i = 0; i < json_array_size(value); i++)
        list_add(heap, made.list, object_from_json(heap, json_array_get(value, i), origin));
    json_t *object = (json_t *)value;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        add_two(heap, made.list,
                object_string(heap, json_object_iter_key(at), (int64_t)json_object_iter_key_len(at),
                              origin),
                object_from_json(heap, json_object_iter_value(at), origin));
    heap_leave(heap);
    return made;
}

Object object_from_json(Heap *heap, const json_t *value, int32_t origin) {
    Object made = OBJECT_NONE;
    if (json_is_string(value))
        made = object_string(heap, json_string_value(value), (int64_t)json_string_length(value), 0);
    else if (json_is_boolean(value))
        made = object_boolean(json_is_true(value));
    else if (json_is_integer(value))
        made = object_integer(json_integer_value(value));
    else if (json_is_real(value))
        made = object_real(json_real_value(value));
    else if (json_is_array(value) || json_is_object(value))
        made = container_from_json(heap, value, origin);
    made.origin = origin;
    return made;
}

static bool strings_equal(Heap *heap, const String *one, const String *other) {
    return one->bytes == other->bytes && heap_spend(heap, one->bytes / BYTES_PER_STEP) &&
           memcmp(one->data, other->data, (size_t)one->bytes) == 0;
}

static Object *find_value(Heap *heap, const List *dict, Object key) {
    if (!heap_spend(heap, dict->count / 8))
        return NULL;
    for (int64_t i = 0; i < dict->count; i += 2) {
        Object own = dict->items[i];
        if (own.kind == KIND_STRING && key.kind == KIND_STRING
                ? strings_equal(heap, own.string, key.string)
                : object_equals(heap, own, key))
            return &dict->items[i + 1];
    }
    return NULL;
}

Object dict_get(Heap *heap, const List *dict, Object key) {
    const Object *value = find_value(heap, dict, key);
    return value ? *value : (Object){0};
}

void dict_set(Heap *heap, List *dict, Object key, Object value) {
    Object *old = find_value(heap, dict, key);
    if (old)
        *old = value;
    else
        add_two(heap, dict, key, value);
}

bool object_is_true(Object object) {
    switch (object.kind) {
    case KIND_ABSENT:
    case KIND_UNDEFINED:
    case KIND_NONE: return false;
    case KIND_BOOLEAN:
    case KIND_INTEGER: return object.integer != 0;
    case KIND_REAL: return object.real != 0;
    case KIND_STRING: return object.string->bytes > 0;
    case KIND_LIST:
    case KIND_TUPLE:
    case KIND_RANGE:
    case KIND_VIEW:
    case KIND_DICT: return object.list->count > 0;
    default: return true;
    }
}

static bool containers_equal(Heap *heap, Kind kind, const List *one, const List *other) {
    if (one->count != other->count || !heap_enter(heap))
        return false;
    bool same = true;
    for (int64_t i = 0; i < one->count && same; i += kind == KIND_DICT ? 2 : 1)
        same = heap_spend(heap, 1) &&
               (kind == KIND_DICT
                    ? object_equals(heap, one->items[i + 1], dict_get(heap, other, one->items[i]))
                    : object_equals(heap, one->items[i], other->items[i]));
    heap_leave(heap);
    return same;
}

bool object_equals(Heap *heap, Object one, Object other) {
    if (object_is_number(one) && object_is_number(other))
        return object_as_exact(one) == object_as_exact(other);
    if (one.kind != other.kind)
        return false;
    switch (one.kind) {
    case KIND_STRING: return strings_equal(heap, one.string, other.string);
    case KIND_LIST:
    case KIND_TUPLE:
    case KIND_RANGE:
    case KIND_DICT: return containers_equal(heap, one.kind, one.list, other.list);
    case KIND_GENERATOR:
    case KIND_NAMESPACE: return one.list == other.list;
    case KIND_UNDEFINED:
    case KIND_NONE: return true;
    default:
        return heap_stop(heap, "comparing views of dicts, loops or functions is not supported");
    }
}

Status object_check_hashable(Heap *heap, Object object) {
    if (object.kind == KIND_LIST || object.kind == KIND_DICT || object.kind == KIND_VIEW)
        return object_refuse(object, "a key");
    if (object.kind != KIND_TUPLE)
        return OK;
    if (!heap_spend(heap, object.list->count) || !heap_enter(heap))
        return heap_failure(heap);
    Status status = OK;
    for (int64_t i = 0; i < object.list->count && status == OK; i++)
        status = object_check_hashable(heap, object.list->items[i]);
    heap_leave(heap);
    return status;
}

const char *object_type(Object object) {
    static const char *const names[] = {
        [KIND_ABSENT] = "nothing", [KIND_UNDEFINED] = "Undefined", [KIND_NONE] = "None",
        [KIND_BOOLEAN] = "bool",   [KIND_INTEGER] = "int",         [KIND_REAL] = "float",
        [KIND_STRING] = "str",     [KIND_LIST] = "list",           [KIND_TUPLE] = "tuple",
        [KIND_RANGE] = "range",    [KIND_VIEW] = "dict view",      [KIND_GENERATOR] = "generator",
        [KIND_DICT] = "dict",      [KIND_NAMESPACE] = "namespace", [KIND_LOOP] = "loop",
        [KIND_MACRO] = "macro",    [KIND_FUNCTION] = "function"};
    return names[object.kind];
}

void object_complain(Object object, const char *verb) {
    if (object.kind != KIND_UNDEFINED)
        error_set("a value of type %s cannot be %s", object_type(object), verb);
    else if (object.name)
        error_set("'%.60s' is undefined, so it cannot be %s", object.name, verb);
    else
        error_set("an undefined value cannot be %s", verb);
}
