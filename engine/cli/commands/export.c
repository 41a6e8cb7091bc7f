#include "base/log.h"
#include "checkpoint/hf/hub.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/source_export.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/settings.h"
#include "engine/run/data/tokenizer_check.h"

Status command_export(const Options *options, int *exit_status) {
    (void)exit_status;
    Path followed;
    TRY(catalog_follow(options->arguments.items[0], &followed));
    const char *name = followed.text;
    bool is_folder = path_is_folder(name);
    if (!is_folder && !(hub_is_name(name) && !path_exists(name)))
        return fail(ERROR_INPUT, "%s is not a run or a checkpoint: there is no such folder", name);
    ModelSource source;
    /* The slash keeps a folder from being taken for a preset. */
    Status status = source_open_adapted(path_format("%s%s", name, is_folder ? "/" : "").text,
                                        options->adapter, NULL, &source);
    if (status == OK && source_is_untrained(&source))
        log_warning(
            "every step up to %s was skipped, so its weights are those that the run began with",
            source.where.text);
    if (status == OK)
        status = source_export(
            &source, &(ExportRequest){.target = options->out,
                                      .format = (ExportFormat)options->format,
                                      .dtype = export_dtype(options->dtype, options->format,
                                                            source_compressed_weights(&source)),
                                      .max_file_bytes = options->max_shard_size});
    SavedTokenizer saved = {0};
    if (status == OK && source_tokenizer(&source, &saved) == OK)
        tokenizer_warn_of_class(&source.config, &saved);
    saved_tokenizer_free(&saved);
    source_close(&source);
    return status;
}
