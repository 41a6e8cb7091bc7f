#include "data/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "data/tokenizer/components/added_tokens.h"
#include "data/tokenizer/components/component.h"
#include "data/tokenizer/parts.h"
#include "data/tokenizer/settings.h"

/* Replaces `entries`, which are the added tokens of tokenizer.json, unless it fails. */
static Status read_settings(const TokenizerFiles *files, json_t *root, Tokenizer *tokenizer,
                            json_t **entries) {
    Status status;
    TokenizerSettings settings;
    json_t *added = NULL;
    TRY_OR_DONE(settings_read(files, class_of_wordpiece(root), &settings));
    TRY_OR_DONE(error_context(settings_apply(&settings, root), "%s",
                              tokenizer_file_name(FILE_TOKENIZER_CONFIG)));
    status = settings_added_tokens(&settings, *entries, &added);
    if (status == OK)
        status = added_tokens_extend(added, &tokenizer->vocabulary);
    TRY_OR_DONE(error_context(status, "the tokens listed beside tokenizer.json"));
    json_decref(*entries);
    *entries = json_incref(added);
done:
    json_decref(added);
    settings_free(&settings);
    return status;
}

static Status read_tokens(const TokenizerFiles *files, json_t *root, Tokenizer *tokenizer) {
    Status status;
    json_t *entries;
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    TRY_OR_DONE(added_tokens_read(root, vocabulary, &entries));
    TRY_OR_DONE(vocabulary_list(vocabulary));
    tokenizer->file_size = vocabulary->size;
    memcpy(tokenizer->file_fingerprint, vocabulary->fingerprint, sizeof vocabulary->fingerprint);
    failure_keep(&tokenizer->refusal, read_settings(files, root, tokenizer, &entries));
    TRY_OR_DONE(vocabulary_list(vocabulary));
    TRY_OR_DONE(stages_read(root, &tokenizer->stages));
    tokenizer->bpe.byte_level = tokenizer->stages.byte_level;
    if (tokenizer->stages.byte_level && tokenizer->wordpiece.vocabulary)
        TRY_OR_DONE(fail(ERROR_INPUT, "pre_tokenizer: ByteLevel is not supported with WordPiece"));
    tokenizer->added = json_incref(entries);
    status = added_tokens_activate(entries, vocabulary, &tokenizer->stages, tokenizer->normalized);
done:
    json_decref(entries);
    return status;
}

static Status read_model(const json_t *model, Tokenizer *tokenizer) {
    tokenizer->vocabulary.model = json_object_get(model, "vocab");
    return wordpiece_is_model(model) ? wordpiece_read(model, &tokenizer->wordpiece)
                                     : bpe_read(model, &tokenizer->bpe);
}

/* Truncation and padding are left over from the last call before the file was saved; transformers
 * sets them anew for each. */
static Status read_root(const TokenizerFiles *files, json_t *root, Tokenizer *tokenizer) {
    const char *version = "1.0";
    if (!json_is_object(json_object_get(root, "model")))
        return fail(ERROR_INPUT, "it has no model, so it is not a tokenizer.json");
    TRY(component_check_keys(root, "version truncation padding added_tokens normalizer "
                                   "pre_tokenizer post_processor decoder model"));
    TRY(json_optional_string(root, "version", &version));
    if (strcmp(version, "1.0") != 0)
        return fail(ERROR_INPUT, "version %.60s is not supported; 1.0 is", version);
    TRY(error_context(read_model(json_object_get(root, "model"), tokenizer), "model"));
    TRY(read_tokens(files, root, tokenizer));
    TRY(template_read(root, &tokenizer->vocabulary, &tokenizer->template));
    tokenizer->encoder_settings = class_encoder_settings(root);
    return decoding_read(root, &tokenizer->decoding);
}

static Status read_file(const TokenizerFiles *files, Tokenizer **tokenizer) {
    json_t *root;
    TRY(error_context(
        json_python_parse(files->data[FILE_TOKENIZER], files->bytes[FILE_TOKENIZER], &root), "%s",
        tokenizer_file_name(FILE_TOKENIZER)));
    Tokenizer *opened = NEW(Tokenizer, 1);
    opened->vocabulary = (Vocabulary){.added = json_object()};
    opened->normalized = json_object();
    Status status = read_root(files, root, opened);
    json_decref(root);
    if (status == OK)
        *tokenizer = opened;
    else
        tokenizer_close(opened);
    return status;
}

Status tokenizer_open(const TokenizerFiles *files, Tokenizer **tokenizer) {
    if (!files->data[FILE_TOKENIZER])
        return fail(ERROR_INPUT, "there is no tokenizer.json%s",
                    tokenizer_files_have_vocabulary(files)
                        ? "; write one with AutoTokenizer's save_pretrained() in transformers"
                        : "");
    const char *outer = memory_note_reading(tokenizer_files_path(files, FILE_TOKENIZER));
    Status status = read_file(files, tokenizer);
    memory_note_reading(outer);
    return status;
}

Status tokenizer_reopen_alone(const TokenizerFiles *files, Tokenizer **tokenizer) {
    TokenizerFiles alone = {.data[FILE_TOKENIZER] = files->data[FILE_TOKENIZER],
                            .bytes[FILE_TOKENIZER] = files->bytes[FILE_TOKENIZER]};
    if ((*tokenizer)->raw_bytes)
        return OK;
    tokenizer_close(*tokenizer);
    *tokenizer = NULL;
    return tokenizer_open(&alone, tokenizer);
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    bpe_free(&tokenizer->bpe);
    wordpiece_free(&tokenizer->wordpiece);
    json_decref(tokenizer->encoder_settings);
    vocabulary_free(&tokenizer->vocabulary);
    json_decref(tokenizer->added);
    json_decref(tokenizer->normalized);
    stages_free(&tokenizer->stages);
    template_free(&tokenizer->template);
    free(tokenizer);
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->vocabulary.size;
}

int32_t tokenizer_file_size(const Tokenizer *tokenizer) {
    return tokenizer->file_size;
}

const char *tokenizer_token(const Tokenizer *tokenizer, int64_t id) {
    return vocabulary_token(&tokenizer->vocabulary, id);
}

int32_t tokenizer_id(const Tokenizer *tokenizer, const char *token) {
    return vocabulary_id(&tokenizer->vocabulary, token);
}

bool tokenizer_is_added(const Tokenizer *tokenizer, const char *token) {
    return *token && json_object_get(tokenizer->added, token);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const char *token = tokenizer_token(tokenizer, id);
    const json_t *entry = token ? json_object_get(tokenizer->added, token) : NULL;
    const json_t *special = json_present(entry, "special");
    return special ? json_is_true(special)
                   : entry && !json_is_true(json_object_get(entry, "normalized"));
}

const char *tokenizer_fingerprint(const Tokenizer *tokenizer) {
    return tokenizer->raw_bytes ? BYTES_TOKENIZER : tokenizer->vocabulary.fingerprint;
}

const char *tokenizer_file_fingerprint(const Tokenizer *tokenizer) {
    return tokenizer->raw_bytes ? BYTES_TOKENIZER : tokenizer->file_fingerprint;
}

Status tokenizer_check_settings(const Tokenizer *tokenizer) {
    return tokenizer->refusal.status == OK ? OK : failure_raise(&tokenizer->refusal);
}

const Template *tokenizer_template(const Tokenizer *tokenizer) {
    return &tokenizer->template;
}
