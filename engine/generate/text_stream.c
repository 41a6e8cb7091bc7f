#include "engine/generate/text_stream.h"

#include <stdlib.h>

#include "base/unicode.h"
#include "checkpoint/hf/hub.h"
#include "checkpoint/sharded/saved_tokenizer.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/special.h"
#include "models/config/config_json.h"

/* `given` receives the files of a tokenizer other than the model's own. */
static Status open_tokenizer(const ModelSource *source, const char *name, const SavedTokenizer *own,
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
static Status find_ends(const json_t *config, const SavedTokenizer *own,
                        const TokenizerFiles *given, TextStream *stream) {
    json_t *generation;
    TRY(special_add_end_ids(config, &stream->ends));
    TRY(tokenizer_files_json(&own->files, FILE_GENERATION_CONFIG, &generation));
    Status status = special_add_end_ids(generation, &stream->ends);
    json_decref(generation);
    TRY(error_context(status, "%s", tokenizer_file_name(FILE_GENERATION_CONFIG)));
    bool is_own = !given->data[FILE_TOKENIZER];
    int32_t end = NO_TOKEN;
    if (!is_own || stream->ends.count == 0)
        TRY(special_end_of_text(stream->tokenizer, is_own ? &own->files : given, &end));
    if (end != NO_TOKEN)
        ids_add(&stream->ends, end);
    return OK;
}

static Status encode(const char *text, int64_t bytes, TextStream *stream) {
    TextEncoder *encoder = text_encoder_create(stream->tokenizer);
    Status status = text_encode(encoder, text, bytes, true, &stream->ids);
    text_encoder_destroy(encoder);
    return error_context(status, "--prompt");
}

static Status add_message(const char *role, const char *flag, const char *text, json_t *messages) {
    if (!utf8_is_valid(text, (int64_t)strlen(text)))
        return fail(ERROR_INPUT, "%s is not valid UTF-8", flag);
    json_array_append_new(messages, json_pack("{s:s, s:s}", "role", role, "content", text));
    return OK;
}

static Status encode_chat(const PromptSettings *settings, const TokenizerFiles *files,
                          TextStream *stream) {
    Status status;
    Chat *chat = NULL;
    Text prompt = {0};
    json_t *messages = json_array();
    if (settings->system)
        TRY_OR_DONE(add_message("system", "--system", settings->system, messages));
    TRY_OR_DONE(add_message("user", "--prompt", settings->prompt, messages));
    TRY_OR_DONE(error_context(chat_open(stream->tokenizer, files, &settings->chat_settings, &chat),
                              "--chat"));
    TRY_OR_DONE(
        error_context(chat_prompt(chat, &(Conversation){.messages = messages}, &prompt), "--chat"));
    TRY_OR_DONE(encode(prompt.data, prompt.bytes, stream));
    if (stream->ids.count == 0)
        TRY_OR_DONE(fail(ERROR_INPUT, "--chat: the chat template gives an empty prompt"));
    stream->hidden = stream->ids.count;
    ids_extend(&stream->ends, chat_stops(chat));
done:
    json_decref(messages);
    free(prompt.data);
    chat_close(chat);
    return status;
}

/* The template's ids after the text are left out, since the text goes on. An empty prompt is the
 * start of a document, which in training follows the end of another. */
static Status encode_prompt(const char *prompt, TextStream *stream) {
    Ids *ids = &stream->ids;
    ids_extend(ids, &tokenizer_template(stream->tokenizer)->before);
    stream->hidden = ids->count;
    TRY(encode(prompt, (int64_t)strlen(prompt), stream));
    for (int64_t i = stream->ends.count - 1; i >= 0 && ids->count == 0; i--)
        if (stream->ends.items[i] < stream->classes) {
            ids_add(ids, stream->ends.items[i]);
            stream->hidden = 1;
        }
    if (ids->count == 0)
        return fail(ERROR_INPUT, "--prompt is empty, and the model has no token to begin with");
    return OK;
}

static Status check_ids(const TextStream *stream) {
    const Ids *ids = &stream->ids;
    for (int64_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= stream->classes)
            return fail(ERROR_INPUT,
                        "--prompt has the token %.60s, whose id %d is outside the model's "
                        "vocabulary of %d",
                        tokenizer_token(stream->tokenizer, ids->items[i]), ids->items[i],
                        stream->classes);
    return OK;
}

Status text_stream_open(const ModelSource *source, const PromptSettings *settings,
                        TextStream *stream) {
    *stream = (TextStream){0};
    Status status;
    SavedTokenizer own;
    TokenizerFiles given = {0};
    json_t *config = model_config_to_json(&source->config);
    TRY_OR_DONE(source_tokenizer(source, &own));
    TRY_OR_DONE(saved_tokenizer_token_ids(&own, config));
    TRY_OR_DONE(open_tokenizer(source, settings->tokenizer, &own, &given, &stream->tokenizer));
    TRY_OR_DONE(tokenizer_check_settings(stream->tokenizer));
    stream->decoder.tokenizer = stream->tokenizer;
    stream->classes = (int32_t)min64(source->config.vocabulary, tokenizer_size(stream->tokenizer));
    TRY_OR_DONE(find_ends(config, &own, &given, stream));
    const TokenizerFiles *files = given.data[FILE_TOKENIZER] ? &given : &own.files;
    TRY_OR_DONE(settings->chat ? encode_chat(settings, files, stream)
                               : encode_prompt(settings->prompt, stream));
    status = check_ids(stream);
done:
    json_decref(config);
    tokenizer_files_free(&given);
    saved_tokenizer_free(&own);
    return status;
}

void text_stream_close(TextStream *stream) {
    if (stream->decoder.tokenizer)
        text_decode_end(&stream->decoder, &stream->text);
    tokenizer_close(stream->tokenizer);
    free(stream->ids.items);
    free(stream->ends.items);
    free(stream->text.data);
    *stream = (TextStream){0};
}

static void print(Text *text) {
    if (text->bytes > 0)
        fwrite(text->data, 1, (size_t)text->bytes, stdout);
    fflush(stdout);
    text->bytes = 0;
}

void text_stream_print_prompt(TextStream *stream) {
    for (int64_t i = stream->hidden; i < stream->ids.count; i++)
        text_decode(&stream->decoder, stream->ids.items[i], &stream->text);
    print(&stream->text);
}

bool text_stream_add(TextStream *stream, int32_t id) {
    if (ids_contain(&stream->ends, id))
        return false;
    ids_add(&stream->ids, id);
    text_decode(&stream->decoder, id, &stream->text);
    print(&stream->text);
    return true;
}

void text_stream_end(TextStream *stream) {
    text_decode_end(&stream->decoder, &stream->text);
    text_add(&stream->text, "\n", 1);
    print(&stream->text);
}
