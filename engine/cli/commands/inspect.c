/* Tells what a path is. */
#include <stdlib.h>

#include "checkpoint/sharded/catalog.h"
#include "checkpoint/source.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/settings.h"
#include "engine/cli/inspect/inspect.h"
#include "engine/run/data/scratch_data.h"

static bool is_model(const char *path) {
    if (path_is_folder(path))
        return path_exists(path_join(path, "config.json").text);
    return path_exists(path) ? path_has_suffix(path, "config.json") : source_exists(path);
}

Status command_inspect(const Options *options, int *exit_status) {
    Path followed;
    TRY(catalog_follow(options->arguments.items[0], &followed));
    const char *path = followed.text;
    Catalog catalog = {0};
    if (path_is_folder(path) && !is_checkpoint(path))
        TRY(catalog_list(catalog_of(path).text, &catalog));
    free(catalog.steps);
    bool is_run = catalog.count > 0 || is_checkpoint(path) ||
                  (path_is_folder(path) && path_exists(path_join(path, "status.json").text));
    if (options->details && (!is_run || options->step))
        return fail(ERROR_INPUT, "--details is for a run's checkpoints, and has no effect %s",
                    is_run ? "with --step" : "on anything else");
    if (option_origin(options, "packing") != FROM_DEFAULT && (is_run || is_model(path)))
        return fail(ERROR_INPUT, "--packing is for data, and %s is a %s", path,
                    is_run ? "run, which has its own" : "model");
    if (options->mask_rate != AUTO && (is_run || is_model(path)))
        return fail(ERROR_INPUT, "--mask-rate is for data, and has no effect on %s", path);
    PreparingSettings preparing = preparing_settings(options);
    if (options->model && (is_run || is_model(path)))
        return fail(ERROR_INPUT, "--model is for a corpus, and has no effect on %s", path);
    if (is_run || is_model(path))
        TRY(scratch_data_refuse_flags(&preparing));
    if (is_run)
        return options->step ? inspect_step(options, path)
                             : inspect_run(options, path, exit_status);
    if (options->step)
        return fail(ERROR_INPUT, "--step needs a run or a checkpoint, and %s is neither", path);
    if (path_is_url(path) && !is_model(path))
        return fail(ERROR_INPUT, "there is no checkpoint or model at %s", path);
    return is_model(path) ? inspect_model(options, path) : inspect_data(options, path);
}
