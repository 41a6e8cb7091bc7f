/* All that a checkpoint holds of a run besides its tensors, and its form in the manifest. */
#pragma once

#include "data/sampling/sampler.h"
#include "engine/run/data/reading_record.h"
#include "kernels/operations/update.h"
#include "models/config/config.h"

/* The first validation set's last and best scores, where a step of 0 is none, and its loss before
 * step 1, which counts as neither. */
typedef struct {
    uint64_t fingerprint; /* of the samples that they are of */
    int64_t step, best_step;
    double loss, accuracy, best_loss;
    bool has_initial;
    double initial_loss;
} ScoreRecord;

/* The weights that a run began with. 0 is unknown, or none. */
typedef struct {
    uint64_t fingerprint, run_id;
} ModelOrigin;

typedef struct {
    int64_t step;     /* the last one done */
    StepState counts; /* of it, what lasts from step to step */
    int64_t skipped_in_a_row;
    /* The tokens that examples have had so far, less the seq_len that the phases count for each. */
    int64_t token_correction;
    ScoreRecord record;
    bool evaluation_owed; /* the last step's was cut short */
    int64_t schedule_origin;
    uint64_t run_id;
    bool from_weights; /* the run began with loaded weights */
    ModelOrigin origin;
    int64_t context; /* the usual --seq-len, where a small data set has shortened it; or else 0 */
    ReadingRecord reading;
    Phase *phases;
    int phase_count;
    json_t *branches; /* a list of the --resume PATH and --reset requests already carried out */
    json_t *lineage;
} Progress;

void progress_begin(Progress *progress, uint64_t run_id, bool from_weights);
Status progress_from_json(const json_t *manifest, Progress *progress);
/* Whether its last phase reads data as version 1 did. */
bool progress_is_legacy(const json_t *manifest);
ModelOrigin progress_origin(const json_t *manifest);
void progress_free(Progress *progress);

/* The manifest's keys other than the tokenizer, the tensors and the files. It takes `layout` over.
 */
json_t *progress_to_json(const Progress *progress, const ModelConfig *config,
                         const json_t *settings, json_t *layout);

/* The keys that an evaluation changes; null where the manifest is to have none. */
json_t *progress_evaluation_to_json(const Progress *progress);

/* Whether steps are being skipped for which the weights may be at fault. A single overflow in fp16
 * is routine. */
bool progress_doubts_weights(const Progress *progress);

const Phase *progress_phase(const Progress *progress);
/* The phase that `step` is, or would be, in. */
const Phase *progress_phase_at(const Progress *progress, int64_t step);
/* What the steps up to `step` take, each at the size of its own phase; 0 before there is a phase.
 */
int64_t progress_taken(const Progress *progress, int64_t step, RunUnit unit);
/* As the metrics count them, up to the last step that token_correction has counted. */
int64_t progress_true_tokens(const Progress *progress, int64_t step);
/* Whether the sources in use are the same, in the same order. */
bool phases_share_data(const Phase *a, const Phase *b);
/* Takes `wanted` over, and starts it at the next step if it differs from the present phase or if
 * `restart`. Each source goes on from its next unseen row unless `restart`. Either way, the present
 * phase then begins with `wanted`'s sources. */
void progress_enter_phase(Progress *progress, Phase wanted, bool restart);
