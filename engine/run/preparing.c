#include "engine/run/preparing.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/log.h"
#include "data/prepare/prepare.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/special.h"

static const char *tokenizer_name(const Options *options) {
    return options->tokenizer ? options->tokenizer : "the model's tokenizer";
}

static Status choose_end(const Options *options, const Tokenizer *tokenizer,
                         const TokenizerFiles *files, int32_t *end) {
    *end = NO_TOKEN;
    if (options->eos && strcmp(options->eos, "none") == 0)
        return OK;
    if (options->eos)
        *end = tokenizer_id(tokenizer, options->eos);
    else
        TRY(error_context(special_end_of_text(tokenizer, files, end), "%s",
                          tokenizer_name(options)));
    if (*end != NO_TOKEN)
        return OK;
    return options->eos ? fail(ERROR_INPUT, "--eos %s is not a token of %s", options->eos,
                               tokenizer_name(options))
                        : fail(ERROR_INPUT,
                               "%s does not say which token ends a text; give --eos TOKEN, or "
                               "--eos none",
                               tokenizer_name(options));
}

#define COUNTED(count, noun) (long long)(count), noun, (count) == 1 ? "" : "s"

static void report_losses(const PrepareProgress *result) {
    if (result->cuts > 0)
        log_warning("a word of over %s was cut in %lld %s%s, where the ids may differ from those "
                    "of the whole text",
                    figure_bytes(ENCODER_MAX_HELD_BYTES).text, COUNTED(result->cuts, "place"));
    if (result->empty > 0)
        log_info("left out %lld %s%s", COUNTED(result->empty, "empty row"));
    if (result->divided > 0)
        log_info("took the documents out of %lld %s%s that held several",
                 COUNTED(result->divided, "row"));
    if (result->unwanted > 0)
        log_warning("left out %lld %s%s whose label, weight or train field says not to train",
                    COUNTED(result->unwanted, "row"));
    if (result->without_target > 0)
        log_warning("there is no token to train on in %lld %s%s",
                    COUNTED(result->without_target, "example"));
    if (result->skipped_rows > 0)
        log_warning("skipped %lld %s%s", COUNTED(result->skipped_rows, "bad row"));
    if (result->skipped_files > 0)
        log_warning("skipped all or the rest of %lld %s%s",
                    COUNTED(result->skipped_files, "bad file"));
}

static void report(const PrepareSettings *settings, const PrepareProgress *result) {
    report_losses(result);
    const int64_t *tokens = result->tokens, *documents = result->documents;
    bool masked = result->kinds >= 1 << DOCUMENT_LABELLED;
    bool ended = settings->end != NO_TOKEN &&
                 result->kinds & (1 << DOCUMENT_TEXT | 1 << DOCUMENT_COMPLETION);
    if (documents[PART_HOLDOUT] > 0)
        log_info("held out %lld %s%s, with %lld tokens, in %s",
                 COUNTED(documents[PART_HOLDOUT], "document"), (long long)tokens[PART_HOLDOUT],
                 path_join(settings->out, HOLDOUT_FOLDER).text);
    if (masked)
        log_info("the loss mask keeps %lld of the %lld tokens", (long long)result->trained,
                 (long long)tokens[PART_TRAINING] + tokens[PART_HOLDOUT]);
    log_info("prepared %s: %lld tokens in %lld %s%s%s%s", settings->out,
             (long long)tokens[PART_TRAINING],
             COUNTED(documents[PART_TRAINING], masked ? "example" : "document"),
             ended ? ", ended by " : "",
             ended ? tokenizer_token(settings->tokenizer, settings->end) : "");
}

/* The flags that have been given, to be typed again. */
static Path flags_for_pipe(const Options *options, const char *out) {
    Path flags = path_format("--out %s", shell_quoted(out).text);
    for (int i = 0; i < option_count; i++) {
        const Option *option = &option_table[i];
        if (!(option->commands & COMMAND_PREPARE) || options->origins[i] == FROM_DEFAULT ||
            strcmp(option->name, "out") == 0)
            continue;
        json_t *value = option_get(option, options);
        char *text = json_is_string(value) ? memory_format("%s", json_string_value(value))
                                           : json_dumps(value, JSON_ENCODE_ANY);
        if (text)
            flags = path_format("%s --%s=%s", flags.text, option->name, shell_quoted(text).text);
        free(text);
        json_decref(value);
    }
    if (options->model && !options->tokenizer)
        flags = path_format("%s --tokenizer %s", flags.text, shell_quoted(options->model).text);
    return flags;
}

Status preparing_run(const Options *options, const Selection *selection, const char *out,
                     const Tokenizer *tokenizer, TokenizerFiles *files) {
    PrepareProgress result;
    Path pipe_flags = flags_for_pipe(options, out);
    PrepareSettings settings = {.selection = selection,
                                .out = out,
                                .field = options->field,
                                .pipe_flags = pipe_flags.text,
                                .overwrite = options->overwrite,
                                .skips = options->on_error,
                                .threads =
                                    options->threads == AUTO ? host_cores() : (int)options->threads,
                                .shard_tokens = options->shard_tokens,
                                .holdout = options->holdout,
                                .tokenizer = tokenizer,
                                .files = files,
                                .end = NO_TOKEN,
                                .chat_style = (ChatStyle)options->chat_template};
    if (tokenizer) {
        TRY(error_context(tokenizer_check_settings(tokenizer), "%s", tokenizer_name(options)));
        TRY(choose_end(options, tokenizer, files, &settings.end));
        TRY(error_context(special_complete_files(tokenizer, settings.end, files), "%s",
                          tokenizer_name(options)));
    }
    TRY(prepare_run(&settings, &result));
    report(&settings, &result);
    return OK;
}
