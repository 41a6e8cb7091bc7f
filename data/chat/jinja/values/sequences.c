#include "data/chat/jinja/values/sequences.h"

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/jinja/values/strings.h"

static bool is_indexed(Object object) {
    return object.kind >= KIND_LIST && object.kind <= KIND_RANGE;
}

Object sequence_of_entries(Heap *heap, const List *dict, EntryPart part, Kind kind) {
    Object entries = object_container(heap, kind);
    for (int64_t i = 0; i < dict->count && heap_spend(heap, 1); i += 2)
        list_add(heap, entries.list,
                 part == ENTRY_PAIRS ? object_pair(heap, dict->items[i], dict->items[i + 1])
                                     : dict->items[i + (part == ENTRY_VALUES)]);
    return entries;
}

Status sequence_begin(Heap *heap, Object object, List *items) {
    *items = (List){0};
    if (object.kind == KIND_STRING) {
        object.safe = false;
        for (int64_t at = 0; at < object.string->bytes && heap_spend(heap, 1);) {
            int64_t start = at;
            utf8_next(object.string->data, &at);
            list_add(heap, items, string_part(heap, object, start, at));
        }
    } else if (object.kind == KIND_DICT) {
        *items = *sequence_of_entries(heap, object.list, ENTRY_KEYS, KIND_LIST).list;
    } else if (object.kind == KIND_GENERATOR) {
        if (object.list->state == GENERATOR_BEGUN)
            return fail(ERROR_INPUT, "going on with a generator that was begun is not supported");
        if (object.list->state == GENERATOR_FRESH) {
            *items = *object.list;
            object.list->state = GENERATOR_BEGUN;
        }
    } else if (is_indexed(object) || object.kind == KIND_VIEW) {
        *items = *object.list;
    } else if (object.kind != KIND_UNDEFINED) {
        return object_refuse(object, "iterated over");
    }
    heap_spend(heap, items->count);
    return heap_check(heap);
}

Status sequence_items(Heap *heap, Object object, List *items) {
    TRY(sequence_begin(heap, object, items));
    if (object.kind == KIND_GENERATOR)
        object.list->state = GENERATOR_SPENT;
    return OK;
}

Status sequence_length(Heap *heap, Object object, int64_t *length) {
    if (object.kind == KIND_STRING)
        *length = string_length(heap, object.string, object.string->bytes);
    else if (is_indexed(object) || object.kind == KIND_VIEW || object.kind == KIND_DICT)
        *length = object.list->count / (object.kind == KIND_DICT ? 2 : 1);
    else if (object.kind == KIND_UNDEFINED)
        *length = 0;
    else
        return object_refuse(object, "measured");
    return OK;
}

Status sequence_contains(Heap *heap, Object container, Object item, bool *found) {
    *found = false;
    if (container.kind == KIND_STRING) {
        if (item.kind != KIND_STRING)
            return object_refuse(item, "looked for in a string");
        *found = string_find(heap, container.string, item.string, 0) >= 0;
        return OK;
    }
    if (container.kind == KIND_DICT || container.kind == KIND_VIEW)
        TRY(object_check_hashable(heap, item));
    if (container.kind == KIND_DICT) {
        *found = dict_get(heap, container.list, item).kind != KIND_ABSENT;
        return OK;
    }
    List items;
    TRY(sequence_begin(heap, container, &items));
    for (int64_t i = 0; i < items.count && !*found; i++)
        *found = object_equals(heap, items.items[i], item);
    return OK;
}

Object sequence_item(Heap *heap, Object container, Object key) {
    if (container.kind == KIND_DICT)
        return dict_get(heap, container.list, key);
    int64_t length;
    if (!object_is_whole(key) || (!is_indexed(container) && container.kind != KIND_STRING) ||
        sequence_length(heap, container, &length) != OK || key.integer >= length ||
        key.integer < -length)
        return (Object){0};
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (container.kind != KIND_STRING)
        return container.list->items[index];
    int64_t start = string_offset(heap, container.string, index), end = start;
    utf8_next(container.string->data, &end);
    return string_part(heap, container, start, end);
}

static int64_t clamp_bound(Object bound, int64_t length, int64_t step, bool is_start) {
    int64_t low = step < 0 ? -1 : 0, high = low + length;
    if (bound.kind == KIND_NONE)
        return is_start == (step > 0) ? low : high;
    return bound.integer < 0 ? max64(bound.integer + length, low) : min64(bound.integer, high);
}

Status sequence_slice(Heap *heap, Object sequence, const Object bounds[3], Object *slice) {
    if (!is_indexed(sequence) && sequence.kind != KIND_STRING)
        return object_refuse(sequence, "sliced");
    for (int i = 0; i < 3; i++)
        if (bounds[i].kind != KIND_NONE && !object_is_whole(bounds[i]))
            return object_refuse(bounds[i], "a bound of a slice");
    int64_t length, step = bounds[2].kind == KIND_NONE ? 1 : bounds[2].integer;
    if (step == 0)
        return fail(ERROR_INPUT, "a slice's step is 0");
    TRY(sequence_length(heap, sequence, &length));
    step = max64(-length - 1, min64(step, length + 1));
    int64_t start = clamp_bound(bounds[0], length, step, true);
    int64_t end = clamp_bound(bounds[1], length, step, false);
    if (sequence.kind == KIND_STRING && step == 1) {
        *slice = string_part(heap, sequence, string_offset(heap, sequence.string, start),
                             string_offset(heap, sequence.string, max64(start, end)));
        return OK;
    }
    List items;
    TRY(sequence_items(heap, sequence, &items));
    Builder text = {.heap = heap};
    *slice = object_container(heap, sequence.kind);
    for (int64_t i = start; i < items.count && (step > 0 ? i < end : i > end); i += step)
        if (sequence.kind == KIND_STRING)
            builder_add_string(&text, items.items[i]);
        else
            list_add(heap, slice->list, items.items[i]);
    if (sequence.kind == KIND_STRING)
        *slice = builder_finish(&text);
    slice->safe = sequence.safe;
    return OK;
}

#define ORDER_OF(one, other)                                                                       \
    ((one) < (other)    ? ORDER_LESS                                                               \
     : (one) > (other)  ? ORDER_GREATER                                                            \
     : (one) == (other) ? ORDER_EQUAL                                                              \
                        : ORDER_NONE)

static Status compare_lists(Heap *heap, const List *one, const List *other, Order *order) {
    int64_t shared = min64(one->count, other->count), at = 0;
    while (at < shared && heap_spend(heap, 1) &&
           object_equals(heap, one->items[at], other->items[at]))
        at++;
    *order = ORDER_OF(one->count, other->count);
    if (!heap_enter(heap))
        return heap_failure(heap);
    Status status =
        at < shared ? sequence_compare(heap, one->items[at], other->items[at], order) : OK;
    heap_leave(heap);
    return status;
}

/* The order of UTF-8's bytes is that of the code points. */
Status sequence_compare(Heap *heap, Object one, Object other, Order *order) {
    if (object_is_whole(one) && object_is_whole(other)) {
        *order = ORDER_OF(one.integer, other.integer);
    } else if (object_is_number(one) && object_is_number(other)) {
        *order = ORDER_OF(object_as_exact(one), object_as_exact(other));
    } else if (one.kind == KIND_STRING && other.kind == KIND_STRING) {
        int64_t shared = min64(one.string->bytes, other.string->bytes);
        int sign = memcmp(one.string->data, other.string->data, (size_t)shared);
        *order = sign ? ORDER_OF(sign, 0) : ORDER_OF(one.string->bytes, other.string->bytes);
        heap_spend(heap, shared / BYTES_PER_STEP);
    } else if (one.kind == other.kind && (one.kind == KIND_LIST || one.kind == KIND_TUPLE)) {
        return compare_lists(heap, one.list, other.list, order);
    } else {
        return fail(ERROR_INPUT, "values of type %s and %s have no order", object_type(one),
                    object_type(other));
    }
    return OK;
}

/* A merge sort, from the bottom up: qsort() is not stable, and a comparison may fail. */
Status sequence_order(Heap *heap, const Object *keys, int stride, int64_t count, bool reversed,
                      int64_t **indices) {
    int64_t *from = HEAP_NEW(heap, int64_t, count), *to = HEAP_NEW(heap, int64_t, count);
    for (int64_t i = 0; i < count; i++)
        from[i] = i;
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t at = 0; at < count;) {
            int64_t left = at, middle = min64(at + width, count), right = middle;
            for (int64_t end = min64(middle + width, count); at < end; at++) {
                Order order = ORDER_EQUAL;
                if (!heap_spend(heap, 1))
                    return heap_failure(heap);
                if (left < middle && right < end)
                    TRY(sequence_compare(heap, keys[stride * from[right]],
                                         keys[stride * from[left]], &order));
                if (order == ORDER_NONE)
                    return fail(ERROR_INPUT, "sorting a NaN is not supported");
                bool takes_right =
                    left == middle || order == (reversed ? ORDER_GREATER : ORDER_LESS);
                to[at] = from[takes_right ? right++ : left++];
            }
        }
        int64_t *sorted = to;
        to = from;
        from = sorted;
    }
    *indices = from;
    return OK;
}
