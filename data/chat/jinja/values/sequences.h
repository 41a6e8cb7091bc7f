/* What Python does with anything that has items: iteration, membership, order and slices. */
#pragma once

#include "data/chat/jinja/values/object.h"

/* What iterating gives, which is not to be changed. A generator is then spent. */
Status sequence_items(Heap *heap, Object object, List *items);
/* The same for a reader that may stop early, after which a generator is refused. */
Status sequence_begin(Heap *heap, Object object, List *items);

Status sequence_length(Heap *heap, Object object, int64_t *length);
Status sequence_contains(Heap *heap, Object container, Object item, bool *found);

/* Absent where Python raises a LookupError or a TypeError. */
Object sequence_item(Heap *heap, Object container, Object key);
/* Each bound is None or a whole number. */
Status sequence_slice(Heap *heap, Object sequence, const Object bounds[3], Object *slice);

/* A dict's keys, values, or pairs of the two, in a container of `kind`. */
typedef enum { ENTRY_KEYS, ENTRY_VALUES, ENTRY_PAIRS } EntryPart;
Object sequence_of_entries(Heap *heap, const List *dict, EntryPart part, Kind kind);

typedef enum { ORDER_LESS, ORDER_EQUAL, ORDER_GREATER, ORDER_NONE } Order;
Status sequence_compare(Heap *heap, Object one, Object other, Order *order);
/* The indices that sort `count` keys, which lie `stride` apart. Equal ones keep their order. */
Status sequence_order(Heap *heap, const Object *keys, int stride, int64_t count, bool reversed,
                      int64_t **indices);
