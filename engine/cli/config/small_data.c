/* The default batch and sequence length, which shrink until a small data set gives a useful number
 * of steps. Neither depends on the ranks, so the run is the same on any mesh. */
#include <math.h>

#include "base/log.h"
#include "engine/run/run.h"

/* A batch below a host's GPUs leaves some idle, so sequences are shortened before that. cuDNN
 * masks documents only at a multiple of 4. */
enum { WIDE_BATCH = 8, MIN_SEQ_LEN = 128, SEQ_LEN_MULTIPLE = 4 };

/* Whether rows of `seq_len` would give each example the loss that it has now. */
static bool holds_examples(const Inputs *inputs, int64_t seq_len) {
    for (const Rows *rows = inputs->rows; rows < inputs->rows + inputs->count; rows++)
        if (!rows->dataset->masked || !rows->settings.separate || rows->packing.longest > seq_len)
            return false;
    return true;
}

static bool may_halve_length(const Run *run) {
    int64_t half = run->options.seq_len / 2;
    bool may = half >= MIN_SEQ_LEN && half % SEQ_LEN_MULTIPLE == 0 &&
               run->options.seq_len_ramp_steps == 0 && holds_examples(&run->inputs, half);
    for (int i = 0; i < run->evaluator.count; i++)
        may &= holds_examples(&run->evaluator.sets[i].inputs, half);
    return may;
}

static Status cut(Run *run) {
    TRY(inputs_cut(&run->inputs, &run->options, PART_TRAIN));
    return evaluator_cut(&run->evaluator, &run->options);
}

Status run_choose_sizes(Run *run) {
    Options *options = &run->options;
    bool free_length = options->seq_len == AUTO, free_batch = options->global_batch == AUTO;
    int64_t usual_length = default_seq_len(&run->source.config);
    options->seq_len = free_length ? usual_length : options->seq_len;
    options->global_batch = free_batch ? DEFAULT_GLOBAL_BATCH : options->global_batch;
    TRY(cut(run));
    double epochs = settings_epochs(run->given, run->given);
    if (!free_batch || epochs == 0)
        return OK;
    int64_t least_batch = max64(1, options->batch_ramp_from);
    while (ceil(epochs * (double)inputs_rows(&run->inputs) / (double)options->global_batch) <
           USEFUL_STEPS) {
        bool may_halve_batch = options->global_batch / 2 >= least_batch;
        if ((options->global_batch <= WIDE_BATCH || !may_halve_batch) && free_length &&
            may_halve_length(run)) {
            options->seq_len /= 2;
            run->progress.context = usual_length;
            TRY(cut(run));
        } else if (may_halve_batch) {
            options->global_batch /= 2;
        } else {
            break;
        }
    }
    if (options->global_batch < DEFAULT_GLOBAL_BATCH)
        log_info("the data is small, so a step takes --global-batch %lld at --seq-len %lld",
                 (long long)options->global_batch, (long long)options->seq_len);
    return OK;
}

void run_warn_of_sizes(const Run *run) {
    const Options *options = &run->options;
    long long steps = options->steps - run->progress.schedule_origin;
    long long rows = inputs_rows(&run->inputs);
    if (steps < USEFUL_STEPS)
        log_warning("the run has only %lld step%s, and a model learns little in under %d; raise "
                    "--epochs or --steps, or lower --global-batch",
                    steps, steps == 1 ? "" : "s", USEFUL_STEPS);
    if (options->lr == 0)
        log_warning("--lr is 0, so the run changes no weight");
    if (options->global_batch > rows)
        log_warning("a step of --global-batch %lld holds more than an epoch, which is %lld "
                    "sample%s, so it repeats them; lower --global-batch",
                    (long long)options->global_batch, rows, rows == 1 ? "" : "s");
    settings_warn_of_idle_ranks(options, run->job.self->size);
}
