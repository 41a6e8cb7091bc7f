#include "engine/transcript.h"

#include <stdlib.h>

#include "checkpoint/carried.h"
#include "data/corpus/chat_template.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/special.h"
#include "data/tokenizer/unicode.h"

/* `given` receives the files of a tokenizer other than the model's own. */
static Status open_tokenizer(const ModelSource *source, const char *name, const Carried *own,
                             TokenizerFiles *given, Tokenizer **tokenizer) {
    if (!name && tokenizer_files_have_vocabulary(&own->files))
        return error_context(tokenizer_open(&own->files, tokenizer), "the tokenizer of %s",
                             source->where.text);
    if (!name && source->config.vocabulary != BYTES_VOCABULARY)
        return fail(ERROR_INPUT,
                    "%s has no tokenizer; add --tokenizer with the one that it was trained with: "
                    "bytes, a tokenizer.json or a model's folder",
                    source->where.text);
    name = name ? name : BYTES_TOKENIZER;
    TRY(tokenizer_find(name, given, tokenizer));
    if (tokenizer_file_size(*tokenizer) > source->config.vocabulary)
        return fail(ERROR_INPUT, "the %s tokenizer has %d ids, and the model only %lld", name,
                    tokenizer_size(*tokenizer), (long long)source->config.vocabulary);
    return OK;
}

/* Those of the model's two configurations, and the tokenizer's own if they name none or it is not
 * the model's. */
static Status find_ends(const json_t *config, const Carried *own, const TokenizerFiles *given,
                        Transcript *transcript) {
    json_t *generation;
    TRY(special_add_end_ids(config, &transcript->ends));
    TRY(tokenizer_files_json(&own->files, FILE_GENERATION_CONFIG, &generation));
    Status status = special_add_end_ids(generation, &transcript->ends);
    json_decref(generation);
    TRY(error_context(status, "%s", tokenizer_file_name(FILE_GENERATION_CONFIG)));
    bool is_own = !given->data[FILE_TOKENIZER];
    int32_t end = NO_TOKEN;
    if (!is_own || transcript->ends.count == 0)
        TRY(special_end_of_text(transcript->tokenizer, is_own ? &own->files : given, &end));
    if (end != NO_TOKEN)
        ids_add(&transcript->ends, end);
    return OK;
}

static Status encode(const char *text, Transcript *transcript) {
    TextEncoder *encoder = text_encoder_create(transcript->tokenizer);
    Status status = text_encode(encoder, text, (int64_t)strlen(text), true, &transcript->ids);
    text_encoder_destroy(encoder);
    return error_context(status, "--prompt");
}

static Status encode_chat(const Options *options, const TokenizerFiles *files,
                          Transcript *transcript) {
    const char *system = options->system ? options->system : "";
    Message messages[] = {{SPEAKER_SYSTEM, system, (int64_t)strlen(system), false},
                          {SPEAKER_USER, options->prompt, (int64_t)strlen(options->prompt), false}};
    for (int i = 0; i < COUNT_OF(messages); i++)
        if (!utf8_is_valid(messages[i].text, messages[i].bytes))
            return fail(ERROR_INPUT, "%s is not valid UTF-8", i ? "--prompt" : "--system");
    Status status;
    Chat chat;
    Marked marked = {0};
    TRY_OR_DONE(error_context(
        chat_template_open(transcript->tokenizer, files, (ChatStyle)options->chat_template, &chat),
        "--chat"));
    chat_render(&chat, messages + !options->system, 2 - !options->system, true, &marked);
    TRY_OR_DONE(encode(marked.text.data, transcript));
    transcript->hidden = transcript->ids.count;
    ids_add(&transcript->ends, chat.end_of_turn);
done:
    marked_free(&marked);
    chat_free(&chat);
    return status;
}

/* The template's ids after the text are left out, since the text goes on. An empty prompt is the
 * start of a document, which in training follows the end of another. */
static Status encode_prompt(const char *prompt, Transcript *transcript) {
    Ids *ids = &transcript->ids;
    ids_extend(ids, &tokenizer_template(transcript->tokenizer)->before);
    transcript->hidden = ids->count;
    TRY(encode(prompt, transcript));
    for (int64_t i = transcript->ends.count - 1; i >= 0 && ids->count == 0; i--)
        if (transcript->ends.items[i] < transcript->classes) {
            ids_add(ids, transcript->ends.items[i]);
            transcript->hidden = 1;
        }
    if (ids->count == 0)
        return fail(ERROR_INPUT, "--prompt is empty, and the model has no token to begin with");
    return OK;
}

static Status check_ids(const Transcript *transcript) {
    const Ids *ids = &transcript->ids;
    for (int64_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= transcript->classes)
            return fail(ERROR_INPUT,
                        "--prompt has the token %.60s, whose id %d is outside the model's "
                        "vocabulary of %d",
                        tokenizer_token(transcript->tokenizer, ids->items[i]), ids->items[i],
                        transcript->classes);
    return OK;
}

Status transcript_open(const ModelSource *source, const Options *options, Transcript *transcript) {
    *transcript = (Transcript){0};
    if (!options->chat && (options->system || options->chat_template != AUTO))
        return fail(ERROR_INPUT, "--system and --chat-template need --chat");
    Status status;
    Carried own;
    TokenizerFiles given = {0};
    json_t *config = model_config_to_json(&source->config);
    TRY_OR_DONE(carried_from_source(source, &own));
    TRY_OR_DONE(carried_token_ids(&own, config));
    TRY_OR_DONE(open_tokenizer(source, options->tokenizer, &own, &given, &transcript->tokenizer));
    TRY_OR_DONE(tokenizer_check_settings(transcript->tokenizer));
    transcript->decoder.tokenizer = transcript->tokenizer;
    transcript->classes =
        (int32_t)min64(source->config.vocabulary, tokenizer_size(transcript->tokenizer));
    TRY_OR_DONE(find_ends(config, &own, &given, transcript));
    const TokenizerFiles *files = given.data[FILE_TOKENIZER] ? &given : &own.files;
    TRY_OR_DONE(options->chat ? encode_chat(options, files, transcript)
                              : encode_prompt(options->prompt, transcript));
    status = check_ids(transcript);
done:
    json_decref(config);
    tokenizer_files_free(&given);
    carried_free(&own);
    return status;
}

void transcript_close(Transcript *transcript) {
    if (transcript->decoder.tokenizer)
        text_decode_end(&transcript->decoder, &transcript->text);
    tokenizer_close(transcript->tokenizer);
    free(transcript->ids.items);
    free(transcript->ends.items);
    free(transcript->text.data);
    *transcript = (Transcript){0};
}

static void print(Text *text) {
    if (text->bytes > 0)
        fwrite(text->data, 1, (size_t)text->bytes, stdout);
    fflush(stdout);
    text->bytes = 0;
}

void transcript_print_prompt(Transcript *transcript) {
    for (int64_t i = transcript->hidden; i < transcript->ids.count; i++)
        text_decode(&transcript->decoder, transcript->ids.items[i], &transcript->text);
    print(&transcript->text);
}

bool transcript_add(Transcript *transcript, int32_t id) {
    if (ids_contain(&transcript->ends, id))
        return false;
    ids_add(&transcript->ids, id);
    text_decode(&transcript->decoder, id, &transcript->text);
    print(&transcript->text);
    return true;
}

void transcript_end(Transcript *transcript) {
    text_decode_end(&transcript->decoder, &transcript->text);
    text_add(&transcript->text, "\n", 1);
    print(&transcript->text);
}
