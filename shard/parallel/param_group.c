#include "shard/parallel/param_group.h"

void param_group_part_tied(TensorTable *table, ParamGroupSpec specs[MAX_PARAM_GROUPS], int *count) {
    int moved_to[MAX_PARAM_GROUPS] = {0};
    for (int i = 0; i < table->count && table->tensors[i].unit == EMBEDDING_UNIT; i++) {
        int from = table->tensors[i].group;
        if (!is_tied_tensor(table, i))
            continue;
        if (!moved_to[from]) {
            moved_to[from] = (*count)++;
            specs[moved_to[from]] = specs[from];
            specs[moved_to[from]].sharding.tied = true;
        }
        table->tensors[i].group = moved_to[from];
    }
}

void param_group_lay_out(ParamGroup *group, const ParamGroupSpec *spec, LayoutScope scope,
                         int index, Arena *arena) {
    layout_build(scope, index, spec->sharding, spec->state.storage == STORAGE_NF4, &group->layout);
    state_lay_out(&group->state, &group->layout, &spec->state, arena);
    gatherer_lay_out(&group->gatherer, &group->state, spec->gather, arena);
    if (spec->state.trainable)
        reducer_lay_out(&group->reducer, &group->state, spec->reduces_once, arena);
}

void param_group_free(ParamGroup *group) {
    gatherer_free(&group->gatherer);
    reducer_free(&group->reducer);
    layout_free(&group->layout);
}

void param_group_plan_traffic(const ParamGroup *group, const GroupUse *use, Traffic *traffic) {
    traffic->bytes[mesh_group_traffic(group->layout.sharding.gather)] +=
        gatherer_planned_bytes(&group->gatherer, use->windows, use->window_count);
    for (Group over = 0; over < GROUP_WORLD && group->state.settings.trainable; over++)
        traffic->bytes[mesh_group_traffic(over)] +=
            reducer_planned_bytes(&group->reducer, over, use->micro_batches);
}
