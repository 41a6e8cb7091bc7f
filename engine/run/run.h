/* A training run on one rank, from the flags to the last checkpoint. run_setup() reads and checks
 * everything, reserves the memory and loads the state without touching the run's folder;
 * run_begin() takes the folder over, and run_loop() takes the steps. */
#pragma once

#include <stdatomic.h>

#include "checkpoint/sharded/saved_tokenizer.h"
#include "checkpoint/source.h"
#include "data/sampling/blend.h"
#include "engine/cli/config/auto_values.h"
#include "engine/run/evaluator.h"
#include "engine/run/exporter.h"
#include "engine/run/folder.h"
#include "engine/run/job.h"
#include "engine/run/progress.h"
#include "engine/telemetry/metrics.h"
#include "engine/telemetry/profile.h"

typedef struct {
    const Options *given;
    double launched;
    Job job;
    RunFolder folder;
    ModelSource source; /* what --model names */
    ModelOrigin origin; /* for a resumed run's progress */
    Inputs inputs;
    Evaluator evaluator;

    /* For the checkpoint being resumed or, with `resumed` false, a fresh start. */
    Checkpoint checkpoint;
    bool resumed;
    bool branching;  /* this launch carries out a --resume PATH or a --reset */
    Options options; /* `given`, sharing its strings, with every value decided */
    Progress progress;
    SavedTokenizer tokenizer; /* on rank 0 */
    Trainer trainer;
    bool laid_out;

    Metrics metrics;
    Profile profile;
    Loader *loader;
    Exporter exporter;
    _Atomic int64_t reported; /* the last step whose result is known */
} Run;

Status run_setup(Run *run);
/* Says what will run, and takes the folder over. */
Status run_begin(Run *run);
/* Whether the last step, or a target, has been reached. */
bool run_is_finished(const Run *run);
/* Sets `exit_status` where the run ends early without a failure. */
Status run_loop(Run *run, int *exit_status);
void run_close(Run *run);

/* The parts of run_setup(). */

/* Opens the next checkpoint to try into run->checkpoint, or clears run->resumed if the run starts
 * afresh. `tried` is the step of one that proved damaged, or -1 at first. */
Status run_find_checkpoint(Run *run, int64_t tried);
/* Opens run->source, and refuses a model that a resumed run did not begin with. */
Status run_open_model(Run *run);
/* Of a source whose weights are open. */
Status run_origin_of(ModelSource *source, ModelOrigin *origin);
/* Opens run->inputs and run->evaluator, preparing any text first. */
Status run_open_data(Run *run);
/* The request that --resume PATH and --reset make, as a checkpoint lists it; NULL for none. */
json_t *run_branch_request(const Options *options);
/* Fails with the difference between the checkpoint's model and --model. */
Status run_refuse_model(const Run *run);
/* Decides run->options but for the layout, checks them against the checkpoint, and sets
 * run->progress for the next step. */
Status run_settle(Run *run);
/* Sets run->tokenizer, and refuses data from another. `damage` is set, on all ranks, if the
 * checkpoint's copy is not sound. */
Status run_carry_tokenizer(Run *run, Failure *damage);

/* Decides the batch and the sequence length of run->options, and cuts all the data into rows. */
Status run_choose_sizes(Run *run);
/* Of too few steps, a rate of 0, a step of over an epoch, and ranks without data. */
void run_warn_of_sizes(const Run *run);
