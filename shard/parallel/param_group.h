/* A parameter group: the tensors of a model that are stored, sharded and trained alike, as one flat
 * parameter for each unit. */
#pragma once

#include "shard/parallel/gatherer.h"
#include "shard/parallel/reducer.h"

enum { MAX_PARAM_GROUPS = 24 };

typedef struct {
    StateSettings state; /* whether it trains, its types, and its optimizer's slots */
    Sharding sharding;
    GatherSettings gather;
    bool reduces_once; /* as reducer_lay_out() takes it */
} ParamGroupSpec;

/* It holds pointers into itself, so it stays where it was laid out. */
typedef struct {
    Layout layout;
    State state;
    Gatherer gatherer;
    Reducer reducer; /* if it trains */
} ParamGroup;

/* For a pipeline: moves the tensors that the embedding and the head share to new groups like their
 * old ones. Both of their ranks must shard them alike, so they lie with nothing else. */
void param_group_part_tied(TensorTable *table, ParamGroupSpec specs[MAX_PARAM_GROUPS], int *count);

/* Takes the table's tensors whose `group` is `index`. */
void param_group_lay_out(ParamGroup *group, const ParamGroupSpec *spec, LayoutScope scope,
                         int index, Arena *arena);
void param_group_free(ParamGroup *group);

/* What a training step asks of a group. */
typedef struct {
    int64_t micro_batches;
    const GatherWindow *windows; /* of its gathers, in order */
    int64_t window_count;
} GroupUse;

/* Adds what this rank sends for the group in such a step. */
void param_group_plan_traffic(const ParamGroup *group, const GroupUse *use, Traffic *traffic);
