#include "engine/cli/config/compression_options.h"

#include <stdlib.h>

#include "base/log.h"
#include "checkpoint/hf/hf_layout.h"

/* The groups that vLLM's kernels take, the usual one first. */
static const int64_t USUAL_GROUPS[] = {128, 64, 32};

static Status read_bits(const char *flag, int64_t given, int *bits) {
    *bits = (int)given;
    return given && given < QUANTIZE_MIN_BITS ? fail(ERROR_INPUT, "--%s takes %d to %d bits", flag,
                                                     QUANTIZE_MIN_BITS, QUANTIZE_MAX_BITS)
                                              : OK;
}

static Status read_pruning(const char *text, Compression *compression) {
    compression->two_of_four = text && strcmp(text, "2:4") == 0;
    if (!text || compression->two_of_four)
        return OK;
    char *end;
    compression->pruned_share = strtod(text, &end);
    if (end == text || *end || !(compression->pruned_share >= 0 && compression->pruned_share < 1))
        return fail(ERROR_INPUT,
                    "--prune is '%.60s'; it takes 2:4, or the share to take out, which is below 1, "
                    "such as 0.5",
                    text);
    return OK;
}

/* 0, for whole rows, if none fits. */
static int64_t largest_usual_group(const TensorTable *table) {
    for (int i = 0; i < COUNT_OF(USUAL_GROUPS); i++)
        if (!tensor_table_find_undivided(table, USUAL_GROUPS[i]))
            return USUAL_GROUPS[i];
    return 0;
}

/* A checkpoint's group, or that of a run's config.yaml, goes with the bits that it was for. */
static bool is_group_outdated(const Options *given, const Checkpoint *resumed) {
    if (given->quantize_group != AUTO)
        return !given->quantize_weights && option_origin(given, "quantize-group") == FROM_CONFIG &&
               option_origin(given, "quantize-weights") == FROM_FLAG;
    const json_t *saved = resumed ? json_object_get(resumed->manifest, "settings") : NULL;
    return json_integer_value(json_object_get(saved, "quantize-weights")) !=
           given->quantize_weights;
}

static Status decide_group(const Options *given, const ModelSource *model, Options *options) {
    const TensorTable *table = &model->table;
    if (is_group_outdated(given, model->resumed))
        options->quantize_group = AUTO;
    if (!options->quantize_weights)
        return options->quantize_group == AUTO
                   ? OK
                   : fail(ERROR_INPUT, "--quantize-group has no effect without --quantize-weights");
    if (options->quantize_group == AUTO)
        options->quantize_group =
            options->quantize_weights == QUANTIZE_MAX_BITS ? 0 : largest_usual_group(table);
    const Tensor *uneven = tensor_table_find_undivided(table, max64(options->quantize_group, 1));
    if (uneven)
        return fail(ERROR_INPUT,
                    "--quantize-group %lld does not divide the %lld inputs of %s; give %lld, or "
                    "another that divides every row (0 is a whole row)",
                    (long long)options->quantize_group, (long long)uneven->columns,
                    hf_name(uneven).text, (long long)largest_usual_group(table));
    return OK;
}

static bool has_nf4(const Options *options, const TensorTable *table) {
    for (int i = 0; i < table->count; i++)
        if (table->tensors[i].storage == STORAGE_NF4)
            return true;
    return options->frozen_dtype != AUTO;
}

static Status check_weights(const Options *options, const ModelSource *model,
                            const Compression *compression) {
    const char *flag = compression->weight_bits ? "--quantize-weights" : "--prune";
    if (model->config.lora.rank)
        return fail(ERROR_INPUT,
                    "%s cannot go with an adapter, which would undo it when the two are merged; "
                    "export the adapted model whole, and compress that",
                    flag);
    if (has_nf4(options, &model->table))
        return fail(ERROR_INPUT, "%s cannot go with weights in NF4, which are rounded already",
                    flag);
    const Tensor *uneven = tensor_table_find_undivided(&model->table, PRUNING_RUN);
    if (compression->two_of_four && uneven)
        return fail(ERROR_INPUT, "--prune 2:4 needs rows of whole fours, and %s has %lld inputs",
                    hf_name(uneven).text, (long long)uneven->columns);
    return OK;
}

Status compression_options_resolve(const Options *given, bool trains, ModelSource *model,
                                   Options *options) {
    Compression compression = {0};
    TRY(read_bits("quantize-weights", options->quantize_weights, &compression.weight_bits));
    TRY(read_bits("quantize-activations", options->quantize_activations,
                  &compression.activation_bits));
    TRY(read_pruning(options->prune, &compression));
    TRY(decide_group(given, model, options));
    compression.group = max64(options->quantize_group, 0);
    if (compression_changes_weights(&compression))
        TRY(check_weights(options, model, &compression));
    if (compression.weight_bits && !model->resumed &&
        source_checkpoint(model)->compressed.compression.weight_bits)
        log_warning(
            "the model's weights are quantised already, and rounding them again moves them; "
            "to train on from their masters, use --resume with another --out");

    ModelConfig config = model->config;
    int own_bits = config.compression.activation_bits;
    if (own_bits && option_origin(options, "quantize-activations") == FROM_DEFAULT) {
        if (!trains)
            compression.activation_bits = own_bits;
        else if (!model->resumed)
            log_warning("the model was made for %d-bit activations; --quantize-activations %d "
                        "trains it with those",
                        own_bits, own_bits);
    }
    config.compression = compression;
    source_extend(model, &config);
    return OK;
}

Status compression_options_check_start(const Options *options, const Compression *compression) {
    if (options->compress_from > 0 && !compression_is_any(compression))
        return fail(ERROR_INPUT, "--compress-from has no effect without --quantize-weights, "
                                 "--quantize-activations or --prune");
    if (options->steps != AUTO && options->compress_from > options->steps)
        return fail(ERROR_INPUT,
                    "--compress-from %lld is past the run's last step, %lld, so nothing would be "
                    "compressed",
                    (long long)options->compress_from, (long long)options->steps);
    return OK;
}
