/* An objective: which head a micro-batch goes through, and the loss that comes of it. */
#pragma once

#include "data/sampling/batch.h"
#include "data/sampling/sampler.h"
#include "engine/telemetry/report.h"
#include "engine/train/objectives/kinds.h"
#include "models/units/decoder.h"

typedef struct {
    bool has_teacher;
    double weight, temperature;
} DistillSettings;

typedef struct {
    PreferenceKind kind;
    double beta;
} PreferenceSettings;

typedef struct {
    double z_loss;
    PreferenceSettings preference;
    DistillSettings distill;
} ObjectiveSettings;

/* The same micro-batch after the blocks of a frozen model, for head_forward() with the same pick.
 * Both models' hidden states then last through any number of runs of either head. Where it is the
 * model itself without its LoRA, the two have one Head, and so one place for its scores. */
typedef struct {
    const Decoder *decoder; /* NULL where no companion has run */
    const HeadParams *params;
    const Pass *pass;
    Hidden hidden;
} CompanionInput;

/* A micro-batch that has been through the blocks. */
typedef struct {
    const Decoder *decoder;
    const HeadParams *params;
    const Pass *pass;
    /* On the device: those of the global batch, where a step trains on examples. */
    const BatchCounts *counts;
    TokenPick pick; /* of the pass's tokens, those that have a target */
    Hidden hidden;
    CompanionInput companion;
    const Teacher *teacher; /* for the head's targets in training, or NULL: see distillation.h */
    StepTotals *totals;     /* on the device; summed over all ranks, they count each target once */
    const ObjectiveSettings *settings;
    void *workspace; /* the objective's own, on the device, which micro-batches share */
} ObjectiveInput;

typedef struct {
    /* What a step's summed loss is divided by in its backward passes. The true count is known only
     * after them, and the update makes up the difference. */
    double (*nominal_count)(StepSize size);
    bool counts_samples; /* the loss is a mean over those, and not over the targets */
    /* For a micro-batch of so many samples and, on a context rank, tokens. May be NULL. */
    int64_t (*workspace_bytes)(int64_t samples, int64_t tokens);
    bool no_dropout, weighs_scores; /* as ModelSettings has them */

    /* Adds to the totals, and gives the gradient of the hidden states for the loss times `scale`.
     */
    void *(*train)(const ObjectiveInput *input, const ObjectiveSettings *settings, float scale);
    /* Adds to the totals, hits included. */
    void (*evaluate)(const ObjectiveInput *input);
    int named_sums; /* how many of the totals' it adds to */
    /* Of a step that has ended, or of an evaluation, from the totals of all ranks. */
    LossTerms (*terms)(const StepTotals *totals, const ObjectiveSettings *settings);
} Objective;

extern const Objective next_token_objective;
extern const Objective masked_lm_objective;
extern const Objective preference_objective;

const Objective *objective_of(ObjectiveKind kind);

/* These add the head's results for the pass's targets to the totals: in training, and with the hits
 * in an evaluation. */
void objective_add_losses(const ObjectiveInput *input, const TokenScores *scores);
void objective_add_scores(const ObjectiveInput *input, const TokenScores *scores);
