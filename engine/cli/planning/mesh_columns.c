#include "engine/cli/planning/mesh_columns.h"

#include <stdio.h>

typedef enum {
    PIPELINE,
    CHUNKS,
    REPLICATE,
    SHARD,
    CONTEXT,
    TENSOR,
    EXPERT,
    MICRO_BATCH,
    RECOMPUTE,
    OFFLOAD,
    RESHARD,
    DEVICE,
    SHARD_SENT,
    REPLICATE_SENT,
    TENSOR_SENT,
    EXPERT_SENT,
    CONTEXT_SENT,
    PIPELINE_SENT,
    STEP,
    COLUMN_COUNT,
} Column;

/* A width counts the gap before the column. Words stand at its left, and figures at its right. */
static const struct {
    const char *title;
    int width;
    bool is_word;
} columns[COLUMN_COUNT] = {
    [PIPELINE] = {"pipeline", 9, false},       [CHUNKS] = {"chunks", 7, false},
    [REPLICATE] = {"replicate", 10, false},    [SHARD] = {"shard", 6, false},
    [CONTEXT] = {"context", 8, false},         [TENSOR] = {"tensor", 7, false},
    [EXPERT] = {"expert", 7, false},           [MICRO_BATCH] = {"micro", 7, false},
    [RECOMPUTE] = {"recompute", 10, true},     [OFFLOAD] = {"offload", 12, true},
    [RESHARD] = {"reshard", 8, true},          [DEVICE] = {"device", 12, false},
    [SHARD_SENT] = {"shard sends", 13, false}, [REPLICATE_SENT] = {"replicate", 12, false},
    [TENSOR_SENT] = {"tensor", 12, false},     [EXPERT_SENT] = {"expert", 12, false},
    [CONTEXT_SENT] = {"context", 12, false},   [PIPELINE_SENT] = {"pipeline", 12, false},
    [STEP] = {"est. step", 11, false},
};

static bool uses(const Plan *plan, Column column) {
    const Strategy *strategy = &plan->config.strategy;
    switch (column) {
    case PIPELINE:
    case PIPELINE_SENT: return strategy->pipeline > 1;
    case CHUNKS: return strategy->chunks > 1;
    case CONTEXT:
    case CONTEXT_SENT: return strategy->context > 1;
    case EXPERT:
    case EXPERT_SENT: return trainer_experts(&plan->config) > 0;
    case OFFLOAD: return strategy->offload_activations || strategy->offload_optimizer;
    case RESHARD: return !strategy->reshard_after_forward && trainer_shards(&plan->config);
    default: return true;
    }
}

static Figure word(const char *text) {
    Figure figure;
    snprintf(figure.text, sizeof figure.text, "%s", text);
    return figure;
}

static Figure number(int64_t count) {
    Figure figure;
    snprintf(figure.text, sizeof figure.text, "%lld", (long long)count);
    return figure;
}

Figure figure_step(double seconds) {
    Figure figure;
    bool is_short = seconds > 0 && seconds < 1;
    double value = is_short ? 1000 * seconds : seconds;
    int decimals = value == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    snprintf(figure.text, sizeof figure.text, "%.*f %s", decimals, value, is_short ? "ms" : "s");
    return figure;
}

static Figure cell(const Plan *plan, Column column) {
    const Strategy *strategy = &plan->config.strategy;
    const int64_t *sent = plan->traffic.bytes;
    switch (column) {
    case PIPELINE: return number(strategy->pipeline);
    case CHUNKS: return number(strategy->chunks);
    case REPLICATE: return number(trainer_data_ranks(&plan->config) / strategy->shard);
    case SHARD: return number(strategy->shard);
    case CONTEXT: return number(strategy->context);
    case TENSOR: return number(strategy->tensor);
    case EXPERT: return number(strategy->expert);
    case MICRO_BATCH: return number(strategy->micro_batch);
    case RECOMPUTE: return word(recompute_name((Recompute)strategy->recompute));
    case OFFLOAD: return word(strategy_offload_name(strategy));
    case RESHARD:
        return word(!trainer_shards(&plan->config)    ? ""
                    : strategy->reshard_after_forward ? "on"
                                                      : "off");
    case DEVICE: return figure_bytes(memory_use_total(&plan->use, MEMORY_DEVICE));
    case SHARD_SENT: return figure_bytes(sent[AXIS_SHARD]);
    case REPLICATE_SENT: return figure_bytes(sent[AXIS_REPLICATE]);
    case TENSOR_SENT: return figure_bytes(sent[AXIS_TENSOR]);
    case EXPERT_SENT: return figure_bytes(sent[TRAFFIC_EXPERTS]);
    case CONTEXT_SENT: return figure_bytes(sent[AXIS_CONTEXT]);
    case PIPELINE_SENT: return figure_bytes(sent[AXIS_PIPELINE]);
    default: return figure_step(plan->time.seconds);
    }
}

/* Without a plan, the titles. */
static void print_row(const bool shown[COLUMN_COUNT], const Plan *plan) {
    const char *gap = "";
    for (Column column = 0; column < COLUMN_COUNT; column++) {
        if (!shown[column])
            continue;
        int width = columns[column].width - 1;
        printf("%s%*s", gap, columns[column].is_word ? -width : width,
               (plan ? cell(plan, column) : word(columns[column].title)).text);
        gap = " ";
    }
}

static const char *remark(const MeshTable *table, int row) {
    const Plan *plan = &table->rows[row];
    if (row == table->recommended)
        return "  recommended";
    if (!plan->fits)
        return "  does not fit";
    return plan_idle_ranks(&plan->config) > 0 ? "  leaves ranks idle" : "";
}

void mesh_columns_print(const MeshTable *table) {
    if (table->count == 0)
        return;
    bool shown[COLUMN_COUNT] = {false};
    for (int row = 0; row < table->count; row++)
        for (Column column = 0; column < COLUMN_COUNT; column++)
            shown[column] |= uses(&table->rows[row], column);
    printf("\n");
    print_row(shown, NULL);
    printf("\n");
    for (int row = 0; row < table->count; row++) {
        print_row(shown, &table->rows[row]);
        printf("%s\n", remark(table, row));
    }
}
