#include "engine/cli/config/conflicts.h"

#include "engine/cli/config/auto_values.h"
#include "engine/cli/config/settings.h"

static Status check_evaluation(const Options *options) {
    BlendSettings blend = blend_settings(options);
    EvaluationPaths paths = evaluation_paths(options);
    EvaluationSets sets;
    TRY(blend_check(&blend, options->data.count));
    Status status = evaluation_sets_list(&paths, &blend, &sets);
    bool validates = evaluation_sets_have_validation(&sets);
    evaluation_sets_close(&sets);
    TRY(status);
    const char *needing = options->keep_best                 ? "keep-best"
                          : options->target_loss != AUTO     ? "target-loss"
                          : options->target_accuracy != AUTO ? "target-accuracy"
                          : options->eval_every > 0          ? "eval-every"
                                                             : NULL;
    if (needing && !validates)
        return fail(ERROR_INPUT, "--%s needs data to evaluate; give --eval-data or --split",
                    needing);
    if (options->keep_best && options->save_mode == SAVE_OFF)
        return fail(ERROR_INPUT, "--keep-best needs checkpoints, and --save-mode is off");
    return OK;
}

static Status check_export(const Options *options) {
    if (!options->export_to && (options->export_every || options->export_best))
        return fail(ERROR_INPUT, "--export-%s needs --export DIR",
                    options->export_every ? "every" : "best");
    if (!options->export_to && options->export_format != EXPORT_MODEL)
        return fail(ERROR_INPUT, "--export-format needs --export DIR");
    if (options->export_best && !options->keep_best)
        return fail(ERROR_INPUT, "--export-best needs --keep-best");
    if (options->export_to && options->save_mode == SAVE_OFF)
        return fail(ERROR_INPUT,
                    "--export reads checkpoints, so it cannot go with --save-mode off");
    return OK;
}

/* A run's config.yaml has every setting, so auto is taken from a file whatever the precision. */
static Status check_loss_scale(const Options *options) {
    bool is_given =
        options->loss_scale != AUTO || option_origin(options, "loss-scale") == FROM_FLAG;
    if (is_given && options->precision != PRECISION_FP16)
        return fail(ERROR_INPUT, "--loss-scale has no effect without --precision fp16");
    return OK;
}

Status conflicts_refuse(const Options *given) {
    TRY(auto_values_check(given));
    if (given->skip_spikes > 0 && given->skip_spikes <= 1)
        return fail(ERROR_INPUT, "--skip-spikes is a factor above 1, such as 5");
    TRY(check_loss_scale(given));
    TRY(check_evaluation(given));
    return check_export(given);
}
