/* What a launch starts from: the run's folder, a checkpoint or none, the model and the data. They
 * are opened before the configuration is resolved, since `auto` depends on them. Nothing in the
 * folder changes here, except that text is prepared into it. */
#pragma once

#include "engine/run/data/run_data.h"
#include "engine/run/exports/export_places.h"
#include "engine/run/resume/companion_source.h"
#include "engine/run/resume/origin.h"

typedef struct {
    const char *out, *checkpoint_dir; /* the second may be NULL */
    double timeout;
    ResumeSettings resume;
    ModelRequest model;
    DataSettings data;
    ExportPlaces export;
} StartSettings;

typedef struct {
    const StartSettings *settings;
    Control *control;
    RunFolder folder;
    Resume resume;
    ModelSource model;
    ModelOrigin origin;        /* of a run that is resumed */
    CompanionSource companion; /* once the configuration is resolved */
    RunData data;
    SavedTokenizer tokenizer; /* that checkpoints carry; on rank 0, after start_check_tokenizer() */
} Start;

/* Every rank calls these. Close the start even if one fails. */
Status start_open(const StartSettings *settings, Control *control, Start *start);
/* Takes the tokenizer of the weights, or else that of the data, and refuses data from another.
 * `damage` is set, on all ranks, if the checkpoint's copy, or what it carries, is not valid. */
Status start_check_tokenizer(Start *start, Failure *damage);
/* Opens the model's weights as far as the run needs them: one that is resumed needs only a base
 * that its checkpoint names. A fresh start gets their `origin`, on rank 0. */
Status start_open_weights(Start *start, const TrainerConfig *config, Readers readers,
                          ModelOrigin *origin);
/* Starts again from the checkpoint that the request names, because it has proved a new one. */
Status start_anew(Start *start);
/* Gives up a checkpoint that has proved damaged, for the one before it. */
Status start_skip_checkpoint(Start *start, const Failure *damage);
void start_close(Start *start);
