/* A step as data: the order in which one rank takes its micro-batches forward and backward.
 *
 * An order lists the actions, and step.c executes any such list. Which pass a micro-batch uses
 * and what must be computed again follow from the list, and each action prefetches the weights that
 * lie in its own direction.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { ACTION_FORWARD, ACTION_BACKWARD } ActionKind;

typedef struct {
    ActionKind kind;
    int32_t micro_batch;
} Action;

typedef struct {
    Action *items;
    int64_t count, capacity;
} Actions;

/* Actions of each kind take the micro-batches in their order. */
typedef struct {
    int passes; /* the most micro-batches that have gone forward and not yet backward */
    void (*list)(int64_t micro_batches, Actions *actions);
} StepOrder;

/* Each micro-batch goes backward before the next goes forward. */
extern const StepOrder gradient_accumulation;

/* An empty list with room for any order of that many. The caller frees its items. */
Actions actions_reserve(int64_t micro_batches);
void actions_add(Actions *actions, ActionKind kind, int64_t micro_batch);
/* Whether the actions at `index` and before it are of one micro-batch, so that what the first left
 * in the buffers that passes share is still there. False at either end of the list. */
bool actions_continue(const Actions *actions, int64_t index);
