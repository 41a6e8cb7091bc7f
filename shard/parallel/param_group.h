/* A parameter group: the tensors of a model that are stored, sharded and trained alike, as one flat
 * parameter for each unit. */
#pragma once

#include "shard/parallel/gatherer.h"
#include "shard/parallel/reducer.h"

enum { MAX_PARAM_GROUPS = 12 };

typedef struct {
    StateSettings state; /* whether it trains, its types, and its optimizer's slots */
    Sharding sharding;
    GatherSettings gather;
} ParamGroupSpec;

/* It holds pointers into itself, so it stays where it was laid out. */
typedef struct {
    Layout layout;
    State state;
    Gatherer gatherer;
    Reducer reducer; /* if it trains */
} ParamGroup;

/* Takes the table's tensors whose `group` is `index`. */
void param_group_lay_out(ParamGroup *group, const ParamGroupSpec *spec, const TensorTable *table,
                         int index, const Mesh *mesh, Arena *arena);
void param_group_free(ParamGroup *group);

/* Adds what this rank sends for the group in a training step. */
void param_group_plan_traffic(const ParamGroup *group, int64_t micro_batches, Traffic *traffic);
