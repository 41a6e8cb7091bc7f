/* The layouts that `plan` sets side by side, and the one that it recommends. */
#pragma once

#include "engine/plan/plan.h"

enum { NO_ROW = -1 };

typedef struct {
    Plan *rows;
    int count;
    int recommended; /* or NO_ROW, if none fits */
} MeshTable;

/* The best few layouts of a search, in their order. */
MeshTable mesh_table_of_search(const PlanRequest *search);
/* Every count of tensor, expert and shard ranks, with the other axes as `plan` has them. If none of
 * those fits and gives every rank data, the best of `search` is added where it does better. */
MeshTable mesh_table_around(const PlanRequest *request, const Plan *plan,
                            const PlanRequest *search);
void mesh_table_free(MeshTable *table);
