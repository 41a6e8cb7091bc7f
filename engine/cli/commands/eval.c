/* A model's loss on a data set, on a trainer that is laid out for forward passes alone. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/cli/commands/commands.h"
#include "engine/run/run.h"
#include "engine/run/tokenizer_check.h"

typedef struct {
    Options options; /* the given ones, sharing their strings, with every value decided */
    Job job;
    ModelSource source;
    Inputs inputs;
    SavedTokenizer tokenizer;
    Trainer trainer;
    bool laid_out;
    Score score;
} Evaluation;

static Status open_inputs(Evaluation *evaluation) {
    Options *options = &evaluation->options;
    ModelSource *source = &evaluation->source;
    TRY(source_open(options->model, &options->model_set, source));
    source->seed = (uint64_t)options->seed;
    /* --split cuts what train would read. Without it, a folder gives its held-out split. */
    Reading reading = {.split = options->split || options->part == PART_TRAIN ? SPLIT_TRAIN
                                                                              : SPLIT_VALIDATION};
    TRY(inputs_open(options, &options->data, source->config.vocabulary, reading,
                    &evaluation->inputs));
    if (options->seq_len == AUTO)
        options->seq_len = default_seq_len(&source->config);
    if (options->part == AUTO)
        options->part = options->split ? PART_VALIDATION : PART_TRAIN;
    TRY(inputs_cut(&evaluation->inputs, options, (Part)options->part));
    options->global_batch = inputs_rows(&evaluation->inputs);
    options->recompute = RECOMPUTE_NONE;
    options->save_mode = SAVE_OFF;
    if (evaluation->job.self->rank > 0)
        return OK;
    TRY(saved_tokenizer_from_source(source, &evaluation->tokenizer));
    return pairing_settle(options, &evaluation->inputs, false, &evaluation->tokenizer);
}

static Status load_model(Evaluation *evaluation) {
    Job *job = &evaluation->job;
    Options *options = &evaluation->options;
    ModelSource *source = &evaluation->source;
    Trainer *trainer = &evaluation->trainer;
    TrainerConfig blueprint = {options,
                               &source->config,
                               &source->table,
                               job->backend,
                               job->settings,
                               job->self->size,
                               .document_mask = evaluation->inputs.document_mask,
                               .forward_only = true};
    TRY(planner_check(&blueprint));
    TRY(job_check_ranks_agree(job, &blueprint, inputs_fingerprint(&evaluation->inputs)));
    TRY(source_open_weights(source, trainer_file_threads(&job->settings)));
    TRY(job_open_device(job));
    Budget budget;
    TRY(job_budget(job, &budget));
    PlanRequest request = {blueprint, job->self->local_size,
                           budget_within_options(budget, options)};
    Plan plan;
    planner_choose(&request, &plan);
    if (!plan.fits && job->self->rank == 0)
        return planner_refuse(&request, &plan);
    TRY(job_share_layout(job, &plan, options));

    trainer_lay_out(trainer, &blueprint, job->self->rank, job->device);
    evaluation->laid_out = true;
    TRY(trainer_prepare(trainer, job->control, 0));
    control_mark(job->control, 0, "loading");
    TRY(state_clear(&trainer->state));
    return state_fill(&trainer->state, 1, source_read, source);
}

static void describe(Evaluation *evaluation) {
    const Options *options = &evaluation->options;
    if (evaluation->source.kind == SOURCE_FRESH)
        log_warning("%s gives fresh weights, which have learnt nothing", options->model);
    else
        log_info("weights: loaded from %s", evaluation->source.where.text);
    job_log_device(&evaluation->job);
    inputs_log(&evaluation->inputs);
}

static void print_result(const Options *options, const Score *score) {
    if (options->json)
        command_print_json(json_pack("{s:f, s:o?, s:f, s:I}", "loss", score->loss, "perplexity",
                                     json_real(exp(score->loss)), "accuracy", score->accuracy,
                                     "tokens", (json_int_t)score->tokens));
    else
        printf("loss %.6f  perplexity %.6g  accuracy %.2f%%  over %lld tokens\n", score->loss,
               exp(score->loss), 100 * score->accuracy, (long long)score->tokens);
}

static Status evaluate(Evaluation *evaluation) {
    TRY(job_start(&evaluation->options, &evaluation->job));
    TRY(open_inputs(evaluation));
    TRY(load_model(evaluation));
    describe(evaluation);
    TRY(scoring_run(&evaluation->trainer, &evaluation->inputs, evaluation->options.global_batch,
                    evaluation->job.control, 0, &evaluation->score, &(bool){false}));
    if (!isfinite(evaluation->score.loss))
        return fail(ERROR_DEVICE, "the loss is not finite; the weights of %s may not be",
                    evaluation->options.model);
    return OK;
}

Status command_eval(const Options *options, int *exit_status) {
    (void)exit_status;
    double start = clock_now();
    Evaluation *evaluation = NEW(Evaluation, 1);
    evaluation->options = *options;
    Failure outcome = {0};
    failure_keep(&outcome, job_conclude(&evaluation->job, evaluate(evaluation)));
    if (outcome.status == OK && evaluation->job.self->rank == 0) {
        log_info("evaluated in %s", figure_seconds(clock_now() - start).text);
        print_result(options, &evaluation->score);
    }
    if (evaluation->laid_out)
        trainer_free(&evaluation->trainer);
    job_close(&evaluation->job);
    saved_tokenizer_free(&evaluation->tokenizer);
    inputs_close(&evaluation->inputs);
    source_close(&evaluation->source);
    free(evaluation);
    return failure_raise(&outcome);
}
