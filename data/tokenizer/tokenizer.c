#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/numbers.h"
#include "data/tokenizer/component.h"
#include "data/tokenizer/parts.h"
#include "data/tokenizer/settings.h"

static Status list_tokens(Tokenizer *tokenizer) {
    json_t *sets[] = {tokenizer->bpe.vocabulary, tokenizer->added_ids}, *id;
    const char *token;
    for (int i = 0; i < COUNT_OF(sets); i++)
        json_object_foreach(sets[i], token, id) {
            tokenizer->size = (int32_t)max64(tokenizer->size, json_integer_value(id) + 1);
        }
    free(tokenizer->tokens);
    tokenizer->tokens = NEW(const char *, tokenizer->size);
    for (int i = 0; i < COUNT_OF(sets); i++)
        json_object_foreach(sets[i], token, id) {
            const char **place = &tokenizer->tokens[json_integer_value(id)];
            if (*place && strcmp(*place, token) != 0)
                return fail(ERROR_INPUT, "\"%.60s\" and \"%.60s\" both have the id %lld", *place,
                            token, json_integer_value(id));
            *place = token;
        }
    return OK;
}

static void take_fingerprint(Tokenizer *tokenizer) {
    uint64_t hash = 0;
    for (int32_t id = 0; id < tokenizer->size; id++)
        if (tokenizer->tokens[id])
            hash = XXH3_64bits_withSeed(tokenizer->tokens[id], strlen(tokenizer->tokens[id]),
                                        hash + (uint64_t)id);
    snprintf(tokenizer->fingerprint, sizeof tokenizer->fingerprint, "%016" PRIx64, hash);
}

/* Replaces `entries`, which are the added tokens of tokenizer.json, unless it fails. */
static Status read_settings(const TokenizerFiles *files, json_t *root, Tokenizer *tokenizer,
                            json_t **entries) {
    Status status;
    TokenizerSettings settings;
    json_t *added = NULL;
    TRY_OR_DONE(settings_read(files, &settings));
    TRY_OR_DONE(error_context(settings_apply(&settings, root), "%s",
                              tokenizer_file_name(FILE_TOKENIZER_CONFIG)));
    status = settings_added_tokens(&settings, *entries, &added);
    if (status == OK)
        status = added_tokens_extend(added, tokenizer);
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
    TRY_OR_DONE(added_tokens_read(root, tokenizer, &entries));
    TRY_OR_DONE(list_tokens(tokenizer));
    take_fingerprint(tokenizer);
    tokenizer->file_size = tokenizer->size;
    memcpy(tokenizer->file_fingerprint, tokenizer->fingerprint, sizeof tokenizer->fingerprint);
    failure_keep(&tokenizer->refusal, read_settings(files, root, tokenizer, &entries));
    TRY_OR_DONE(list_tokens(tokenizer));
    take_fingerprint(tokenizer);
    TRY_OR_DONE(pipeline_read(root, tokenizer));
    tokenizer->added = json_incref(entries);
    status = added_tokens_activate(entries, tokenizer);
done:
    json_decref(entries);
    return status;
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
    TRY(error_context(bpe_read(json_object_get(root, "model"), &tokenizer->bpe), "model"));
    TRY(read_tokens(files, root, tokenizer));
    TRY(template_read(root, tokenizer));
    return decoding_read(root, &tokenizer->decoding);
}

Status tokenizer_open(const TokenizerFiles *files, Tokenizer **tokenizer) {
    json_t *root;
    if (!files->data[FILE_TOKENIZER])
        return fail(ERROR_INPUT, "there is no tokenizer.json%s",
                    tokenizer_files_have_vocabulary(files)
                        ? "; write one with AutoTokenizer's save_pretrained() in transformers"
                        : "");
    TRY(json_python_parse(files->data[FILE_TOKENIZER], files->bytes[FILE_TOKENIZER], &root));
    Tokenizer *opened = NEW(Tokenizer, 1);
    opened->added_ids = json_object();
    opened->normalized = json_object();
    Status status = read_root(files, root, opened);
    json_decref(root);
    if (status == OK)
        *tokenizer = opened;
    else
        tokenizer_close(opened);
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
    json_decref(tokenizer->added_ids);
    json_decref(tokenizer->added);
    json_decref(tokenizer->normalized);
    free(tokenizer->tokens);
    added_free(&tokenizer->added_raw);
    added_free(&tokenizer->added_normalized);
    for (int i = 0; i < tokenizer->stage_count; i++)
        pattern_free(tokenizer->stages[i].pattern);
    free(tokenizer->template.before.items);
    free(tokenizer->template.after.items);
    free(tokenizer);
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->size;
}

int32_t tokenizer_file_size(const Tokenizer *tokenizer) {
    return tokenizer->file_size;
}

const char *tokenizer_token(const Tokenizer *tokenizer, int64_t id) {
    return id >= 0 && id < tokenizer->size ? tokenizer->tokens[id] : NULL;
}

int32_t tokenizer_id(const Tokenizer *tokenizer, const char *token) {
    const json_t *added = json_object_get(tokenizer->added_ids, token);
    return added ? (int32_t)json_integer_value(added) : bpe_id(&tokenizer->bpe, token);
}

bool tokenizer_is_added(const Tokenizer *tokenizer, const char *token) {
    return *token && json_object_get(tokenizer->added, token);
}

const char *tokenizer_fingerprint(const Tokenizer *tokenizer) {
    return tokenizer->raw_bytes ? BYTES_TOKENIZER : tokenizer->fingerprint;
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
