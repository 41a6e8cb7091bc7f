#include "engine/run/data/preparing.h"

#include <stdlib.h>

#include "base/host/host.h"
#include "base/log.h"
#include "data/prepare/prepare.h"
#include "data/tokenizer/adding.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/special.h"

static const char *tokenizer_name(const PreparingSettings *given) {
    return given->tokenizer ? given->tokenizer : "the model's tokenizer";
}

Status preparing_add_tokens(const PreparingSettings *given, bool must_be_new, TokenizerFiles *files,
                            Tokenizer **tokenizer) {
    if (given->added_tokens.count == 0)
        return OK;
    if (!*tokenizer)
        return fail(ERROR_INPUT, "--add-token needs a tokenizer; give --tokenizer");
    if (must_be_new)
        TRY(tokenizer_check_new(*tokenizer, &given->added_tokens, given->with_lora));
    return tokenizer_add_tokens(&given->added_tokens, files, tokenizer);
}

bool preparing_finds_pairs(const PreparingSettings *given, const char *file) {
    return prepare_finds_pairs(file, &given->rows);
}

static Status choose_end(const PreparingSettings *given, const Tokenizer *tokenizer,
                         const TokenizerFiles *files, int32_t *end) {
    *end = NO_TOKEN;
    if (given->eos && strcmp(given->eos, "none") == 0)
        return OK;
    if (given->eos)
        *end = tokenizer_id(tokenizer, given->eos);
    else
        TRY(error_context(special_end_of_text(tokenizer, files, end), "%s", tokenizer_name(given)));
    if (*end != NO_TOKEN)
        return OK;
    return given->eos ? fail(ERROR_INPUT, "--eos %s is not a token of %s", given->eos,
                             tokenizer_name(given))
                      : fail(ERROR_INPUT,
                             "%s does not say which token ends a text; give --eos TOKEN, or "
                             "--eos none",
                             tokenizer_name(given));
}

#define COUNTED(count, noun) (long long)(count), noun, (count) == 1 ? "" : "s"

static void report_omissions(const PrepareProgress *result) {
    static const char *const losses[OMISSION_COUNT] = {
        [OMITS_REASONING] = "the assistant's reasoning, which so is not trained on",
        [OMITS_TEXT_BESIDE_CALL] = "the text beside a tool call, which so is not trained on",
        [OMITS_TOOLS] = "the list of tools, which the model so does not see"};
    for (Omission omission = 0; omission < OMISSION_COUNT; omission++)
        if (result->omitted[omission] > 0)
            log_warning("in %lld %s%s the chat template leaves out %s; another --chat-template, or "
                        "a --template-var, may keep it",
                        COUNTED(result->omitted[omission], "conversation"), losses[omission]);
}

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
    if (result->further > result->pairs)
        log_info("the template rewrites earlier turns, so conversations were split, which gave "
                 "%lld more %s%s",
                 COUNTED(result->further - result->pairs, "example"));
    report_omissions(result);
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
    int64_t sides = result->pairs > 0 ? 2 : 1;
    if (documents[PART_HOLDOUT] > 0)
        log_info("held out %lld %s%s, with %lld tokens, in %s",
                 COUNTED(documents[PART_HOLDOUT] / sides, sides > 1 ? "pair" : "document"),
                 (long long)tokens[PART_HOLDOUT], path_join(settings->out, HOLDOUT_FOLDER).text);
    if (result->date.year)
        log_info("the template was given the date %04d-%02d-%02d", result->date.year,
                 result->date.month, result->date.day);
    if (masked)
        log_info("the loss mask keeps %lld of the %lld tokens", (long long)result->trained,
                 (long long)tokens[PART_TRAINING] + tokens[PART_HOLDOUT]);
    log_info("prepared %s: %lld tokens in %lld %s%s%s%s", settings->out,
             (long long)tokens[PART_TRAINING],
             COUNTED(documents[PART_TRAINING] / sides, sides > 1 ? "pair"
                                                       : masked  ? "example"
                                                                 : "document"),
             ended ? ", ended by " : "",
             ended ? tokenizer_token(settings->tokenizer, settings->end) : "");
}

Status preparing_run(const PreparingSettings *given, const Selection *selection, const char *out,
                     const Tokenizer *tokenizer, TokenizerFiles *files) {
    PrepareProgress result;
    Path pipe_flags = path_format("--out %s%s", shell_quoted(out).text, given->flags.text);
    PrepareSettings settings = {.selection = selection,
                                .out = out,
                                .pipe_flags = pipe_flags.text,
                                .overwrite = given->overwrite,
                                .skips = given->skips,
                                .threads =
                                    given->threads == AUTO ? host_cores() : (int)given->threads,
                                .shard_tokens = given->shard_tokens,
                                .holdout = given->holdout,
                                .tokenizer = tokenizer,
                                .tokenizer_path = given->tokenizer,
                                .files = files,
                                .end = NO_TOKEN,
                                .flags = given->rows,
                                .shares_flags = given->shares_flags,
                                .insists_on_date = given->insists_on_date,
                                .tables_as_text = given->tables_as_text};
    if (tokenizer) {
        TRY(error_context(tokenizer_check_settings(tokenizer), "%s", tokenizer_name(given)));
        TRY(choose_end(given, tokenizer, files, &settings.end));
        TRY(error_context(special_complete_files(tokenizer, settings.end, files), "%s",
                          tokenizer_name(given)));
    }
    TRY(prepare_run(&settings, &result));
    report(&settings, &result);
    return OK;
}
