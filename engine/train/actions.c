#include "engine/train/actions.h"

#include <assert.h>

#include "base/memory.h"

Actions actions_reserve(int64_t micro_batches) {
    return (Actions){.items = NEW(Action, 2 * micro_batches), .capacity = 2 * micro_batches};
}

void actions_add(Actions *actions, ActionKind kind, int64_t micro_batch) {
    assert(actions->count < actions->capacity);
    actions->items[actions->count++] = (Action){kind, (int32_t)micro_batch};
}

bool actions_continue(const Actions *actions, int64_t index) {
    return index > 0 && index < actions->count &&
           actions->items[index - 1].micro_batch == actions->items[index].micro_batch;
}

static void list_in_turn(int64_t micro_batches, Actions *actions) {
    for (int64_t micro_batch = 0; micro_batch < micro_batches; micro_batch++) {
        actions_add(actions, ACTION_FORWARD, micro_batch);
        actions_add(actions, ACTION_BACKWARD, micro_batch);
    }
}

const StepOrder gradient_accumulation = {.passes = 1, .list = list_in_turn};
