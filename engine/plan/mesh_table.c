#include "engine/plan/mesh_table.h"

#include <stdlib.h>

#include "base/auto.h"
#include "base/memory.h"
#include "engine/plan/planner.h"
#include "engine/plan/ranking.h"
#include "engine/plan/valid_meshes.h"

enum { SEARCH_ROWS = 5 };

MeshTable mesh_table_of_search(const PlanRequest *search) {
    MeshTable table = {.rows = NEW(Plan, SEARCH_ROWS)};
    table.count = planner_rank(search, SEARCH_ROWS, table.rows);
    table.recommended = table.count > 0 ? 0 : NO_ROW;
    return table;
}

static void add_row(const PlanRequest *request, const Plan *plan, MeshTable *table) {
    if (plan->fits &&
        (table->recommended == NO_ROW ||
         ranking_compare(ranking_merit_of(request, plan),
                         ranking_merit_of(request, &table->rows[table->recommended])) < 0))
        table->recommended = table->count;
    APPEND(table->rows, table->count) = *plan;
}

static void add_best_of(const PlanRequest *search, MeshTable *table) {
    bool has_any = table->recommended != NO_ROW;
    if (has_any && plan_idle_ranks(&table->rows[table->recommended].config) == 0)
        return;
    Plan best;
    if (planner_rank(search, 1, &best) == 1 && (!has_any || plan_idle_ranks(&best.config) == 0))
        add_row(search, &best, table);
}

MeshTable mesh_table_around(const PlanRequest *request, const Plan *plan,
                            const PlanRequest *search) {
    PlanRequest row = *request;
    Strategy *strategy = &row.config.strategy;
    strategy->context = plan->config.strategy.context;
    strategy->pipeline = plan->config.strategy.pipeline;
    strategy->chunks = plan->config.strategy.chunks;
    strategy->tensor = strategy->expert = strategy->shard = AUTO;
    Meshes meshes = valid_meshes_list(&row.config);
    MeshTable table = {.recommended = NO_ROW};
    for (int i = 0; i < meshes.count; i++) {
        Plan chosen;
        *strategy = meshes.items[i];
        planner_choose(&row, &chosen);
        add_row(request, &chosen, &table);
    }
    free(meshes.items);
    add_best_of(search, &table);
    return table;
}

void mesh_table_free(MeshTable *table) {
    free(table->rows);
    *table = (MeshTable){0};
}
