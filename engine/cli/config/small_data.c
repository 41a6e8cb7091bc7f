#include "engine/cli/config/small_data.h"

#include <math.h>

#include "base/log.h"
#include "engine/cli/config/auto_values.h"
#include "engine/cli/config/settings.h"

/* A batch below a host's GPUs leaves some idle, so sequences are shortened before that. cuDNN
 * masks documents only at a multiple of 4. */
enum { WIDE_BATCH = 8, MIN_SEQ_LEN = 128, SEQ_LEN_MULTIPLE = 4 };
/* Unpacked rows are a whole number of attention's tiles. */
enum { UNPACKED_MULTIPLE = 64 };

/* Whether rows of `seq_len` would give each example the loss that it has now. */
static bool holds_examples(const Blend *blend, int64_t seq_len) {
    for (const Rows *rows = blend->rows; rows < blend->rows + blend->count; rows++)
        if (rows->examples.reader
                ? rows->census.longest == 0 || rows->census.longest > seq_len
                : !rows->dataset->masked || !(rows->settings.separate || rows->settings.unpacked) ||
                      rows->packing.longest > seq_len)
            return false;
    return true;
}

static bool may_shorten(const Options *options, const RunData *data, int64_t seq_len) {
    bool may = options->seq_len_ramp_steps == 0 && holds_examples(&data->training, seq_len);
    for (int i = 0; i < data->evaluation.count; i++)
        may &= holds_examples(&data->evaluation.items[i].blend, seq_len);
    return may;
}

static bool may_halve_length(const Options *options, const RunData *data) {
    int64_t half = options->seq_len / 2;
    return half >= MIN_SEQ_LEN && half % SEQ_LEN_MULTIPLE == 0 && may_shorten(options, data, half);
}

/* Without packing, all that a row has beyond the longest example is padding, or unused memory. */
static Status fit_length(RunData *data, Options *options, int64_t *context) {
    for (int64_t length = UNPACKED_MULTIPLE; length < options->seq_len; length += UNPACKED_MULTIPLE)
        if (may_shorten(options, data, length)) {
            *context = options->seq_len;
            options->seq_len = length;
            return run_data_cut(data, row_shape(options));
        }
    return OK;
}

Status small_data_choose_sizes(const Options *given, const ModelConfig *model, RunData *data,
                               Options *options, int64_t *context) {
    bool free_length = options->seq_len == AUTO, free_batch = options->global_batch == AUTO;
    int64_t usual_length = default_seq_len(model);
    options->seq_len = free_length ? usual_length : options->seq_len;
    options->global_batch = free_batch ? DEFAULT_GLOBAL_BATCH : options->global_batch;
    if (!data)
        return OK;
    TRY(run_data_cut(data, row_shape(options)));
    if (free_length && (!options->packing || blend_documents(&data->training)))
        TRY(fit_length(data, options, context));
    double epochs = length_in_epochs(given, given);
    if (!free_batch || epochs == 0)
        return OK;
    int64_t least_batch = max64(1, options->batch_ramp_from);
    while (ceil(epochs * (double)blend_rows(&data->training) / (double)options->global_batch) <
           USEFUL_STEPS) {
        bool may_halve_batch = options->global_batch / 2 >= least_batch;
        if ((options->global_batch <= WIDE_BATCH || !may_halve_batch) && free_length &&
            may_halve_length(options, data)) {
            options->seq_len /= 2;
            *context = usual_length;
            TRY(run_data_cut(data, row_shape(options)));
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
