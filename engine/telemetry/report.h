/* What is known of a step once it has ended, and the named values that are written of it. */
#pragma once

#include "engine/telemetry/rank_stats.h"
#include "engine/train/scoring.h"

typedef struct {
    int64_t step, samples, tokens; /* so far, this step's included */
    int64_t step_tokens, seq_len;
    double lr, seconds; /* from the end of the step before to the end of this one */
    Traffic sent;
    StepState state;
    RankStats stats;
    const Score *scores; /* of an evaluation after this step */
    int score_count;
} StepReport;

/* What holds for every step of a launch. */
typedef struct {
    const Options *options;
    const ModelConfig *config;
    int ranks;
    int64_t parameters, device_bytes;
    double peak_flops; /* of one rank's card; 0 where there is none to compare with */
} RunFacts;

typedef enum { VALUE_REAL, VALUE_WHOLE, VALUE_TRUTH } ValueType;

/* In TensorBoard it is GROUP/NAME. In metrics.jsonl it is NAME, or for a score GROUP_NAME. */
typedef struct {
    const char *group, *name;
    ValueType type;
    double number;
    bool is_score;
} Value;

typedef struct {
    Value *items;
    int count;
} Values;

/* The caller frees the items. */
Values report_values(const StepReport *report, const RunFacts *facts);

/* Sums over some steps. */
typedef struct {
    int64_t steps,
        trained_steps; /* those not skipped, which alone count in the loss and the norm */
    double loss, gradient_norm;
    double tokens, flops, seconds, costs[COST_COUNT];
} Tally;

void tally_add(Tally *tally, const StepReport *report, const RunFacts *facts);

const char *cost_name(Cost cost);
/* The dense bf16 FLOP/s of the card that calls itself `name`; 0 if that is not known. */
double gpu_peak_flops(const char *name);
