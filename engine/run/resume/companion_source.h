/* Where a companion model's weights come from, and how checkpoints know them again.
 *
 * No checkpoint stores a companion. Each names it as base_model.h names a base: by where it was,
 * its configuration and a checksum of every value. So it may move, and a run that is resumed with
 * another, or with none, is refused unless changes are accepted. */
#pragma once

#include "engine/run/resume/origin.h"
#include "engine/train/companion.h"

#define COMPANION_KEY "companion" /* of a manifest */

typedef struct {
    const char *role; /* "teacher" or "reference", as its flag is called; NULL for no companion */
    /* All that --model takes, or NULL for the model that the run starts from. That costs no second
     * copy of the weights where a fresh adapter is all that trains. */
    const char *name;
    ModelRequest start; /* of the run's own model */
    uint64_t seed;      /* of fresh weights */
    bool evaluates;     /* evaluations run it too */
} CompanionRequest;

/* It holds pointers into itself, so it stays where it was opened. */
typedef struct {
    CompanionRequest request;
    CompanionKind kind;
    ModelSource source;   /* of a separate one */
    ParamGrouping groups; /* of either kind */
    json_t *record;       /* for checkpoints; it is complete once the weights are open */
} CompanionSource;

/* Reads the configuration alone, and sets `config->companion`. `config` has the run's parameter
 * groups, `model` is the run's, and `resumed` may be NULL. Refuses one that takes other inputs, or
 * has a vocabulary of another size. Takes one that is zeroed or open, and is closed even if this
 * fails. */
Status companion_source_open(const CompanionRequest *request, const ModelSource *model,
                             const Checkpoint *resumed, CompanionSource *companion,
                             TrainerConfig *config);
/* Whether the checkpoint's run had a companion in the request's role. If so, the request then asks
 * for that one, and points into the checkpoint and into `changes`, which the caller frees. */
bool companion_request_as_recorded(const Checkpoint *checkpoint, Names *changes,
                                   CompanionRequest *request);
/* Every rank calls it. It reads all the weights for their checksum, unless there is no checkpoint
 * to resume or to save. */
Status companion_source_open_weights(CompanionSource *companion, const TrainerConfig *config,
                                     const Checkpoint *resumed, Readers readers);
/* Fills the trainer's companion on all ranks, says where from, and lets the files go. */
Status companion_source_load(CompanionSource *source, Companion *companion, Control *control);
/* Adds its record to a checkpoint's manifest. */
void companion_source_describe(const CompanionSource *companion, json_t *description);
void companion_source_close(CompanionSource *companion);
