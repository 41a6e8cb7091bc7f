/* What is known of a step once it has ended, and the named values that are written of it. */
#pragma once

#include "base/auto.h"
#include "base/json.h"
#include "base/path.h"
#include "engine/telemetry/rank_stats.h"

enum { MAX_LOSS_TERMS = 8 };

/* What an objective says of a step or an evaluation, by the names that the metrics take. */
typedef struct {
    struct {
        const char *name;
        double value;
    } items[MAX_LOSS_TERMS]; /* the first is "loss" */
    int count;
    double cross_entropy; /* of a token, whose exponential is the perplexity */
    /* What the loss is a mean over, if not tokens: "pairs". There is then no perplexity. */
    const char *unit;
} LossTerms;

/* An evaluation's result. */
typedef struct {
    const char *key; /* of its metrics: "eval", "eval_NAME" or "test" */
    double loss, accuracy;
    int64_t tokens; /* or the count of the terms' unit */
    LossTerms terms;
} Score;

typedef struct {
    char key[32]; /* "expert_load_N" for layer N */
    double load;  /* the busiest expert's tokens over the mean of all; 1 is an even load */
} LayerLoad;

/* What the routers did, over the global batch. A model without experts has no layers here. */
typedef struct {
    double balance_loss;
    int64_t idle_experts; /* that got no token, in all layers */
    const LayerLoad *layers;
    int layer_count;
} RoutingReport;

typedef struct {
    int64_t step, samples, tokens; /* so far, this step's included */
    double epoch;                  /* likewise */
    int64_t step_tokens;
    int64_t kept_tokens; /* of a sequence, in a run that drops tokens; otherwise 0 */
    double lr, seconds;  /* from the end of the step before to the end of this one */
    Traffic sent;
    StepState state;
    LossTerms terms;
    RoutingReport routing;
    RankStats stats;
    const Score *scores; /* of an evaluation after this step */
    int score_count;
} StepReport;

typedef struct {
    int64_t log_every;  /* or AUTO, by the clock */
    int64_t statistics; /* STATISTICS_ bits */
    bool tensorboard;
    const char *tensorboard_dir, *mllog; /* or NULL */
} MetricsSettings;

/* Of training on a token. Attention's grow with its document's length, in layers without a window
 * and in those with one. The head's are spent only on a token that has a target. */
typedef struct {
    double fixed, per_position, per_position_in_window, window, per_target;
} TokenFlops;

/* A window counts as the length at which full causal attention would see as many keys. */
static inline double token_flops_in_blocks(const TokenFlops *flops, int64_t document_length) {
    double length = (double)document_length, window = flops->window;
    double windowed = window < length ? window * (2 - window / length) : length;
    return flops->fixed + flops->per_position * length + flops->per_position_in_window * windowed;
}

/* What a plan expects of a token, where its row is one document and that share has a target. */
static inline double token_flops_at(const TokenFlops *flops, int64_t seq_len, double target_share) {
    return token_flops_in_blocks(flops, seq_len) + target_share * flops->per_target;
}

/* What the time model expects of a step at the full batch and length, of such tokens. */
typedef struct {
    double tokens_per_second; /* 0 where there is no estimate */
    bool all_are_targets;     /* it assumes so of the tokens, and counts targets in tokens */
    char basis[192];          /* what it is from, or why there is none */
} PlannedRate;

/* What holds for every step of a launch. */
typedef struct {
    MetricsSettings wanted;
    const json_t *settings; /* as a checkpoint saves them */
    const char *optimizer;
    int64_t steps;
    int ranks;
    bool pipelined;
    int64_t parameters;      /* that train */
    int64_t adam_parameters; /* those that have Adam's moments */
    int64_t device_bytes;
    double peak_flops; /* of one rank's GPU; 0 where there is none to compare with */
    PlannedRate planned;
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
Values score_values(const Score *scores, int count);
/* As in "loss 2.1000  perplexity 8.166  accuracy 50.00%", with that many decimals in the loss. */
Path score_text(const Score *score, int decimals);
const char *score_unit(const Score *score);
/* For a line: "  NAME VALUE" for each term after the first, with spaces for underscores. */
Path loss_terms_text(const LossTerms *terms);

/* Sums over some steps. */
typedef struct {
    int64_t steps,
        trained_steps; /* those not skipped, which alone count in the loss and the norm */
    double loss, gradient_norm, terms[MAX_LOSS_TERMS];
    double tokens, targets, flops, seconds, costs[COST_COUNT];
} Tally;

void tally_add(Tally *tally, const StepReport *report);

const char *cost_name(Cost cost);
/* Whether such a run reports it. */
bool cost_applies(Cost cost, const RunFacts *facts);
