#include "checkpoint/hf/hub.h"
#include "data/selection/corpus_files.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/settings.h"

Status command_prepare(const Options *options, int *exit_status) {
    (void)exit_status;
    Status status;
    TokenizerFiles files = {0};
    Tokenizer *tokenizer = NULL;
    Selection selection = {0};
    PreparingSettings settings = preparing_settings(options);
    if (options->tokenizer)
        TRY_OR_DONE(tokenizer_find(options->tokenizer, &files, &tokenizer));
    TRY_OR_DONE(preparing_add_tokens(&settings, true, &files, &tokenizer));
    TRY_OR_DONE(corpus_files_list(&options->arguments, options->out, &selection));
    selection_log(&selection, "input");
    status =
        preparing_run(&settings, &selection, options->out, tokenizer, tokenizer ? &files : NULL);
done:
    selection_free(&selection);
    tokenizer_close(tokenizer);
    tokenizer_files_free(&files);
    return status;
}
