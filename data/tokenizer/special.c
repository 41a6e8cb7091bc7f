#include "data/tokenizer/special.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/parts.h"
#include "data/tokenizer/settings.h"

Status special_add_end_ids(const json_t *config, Ids *ids) {
    const json_t *value = json_present(config, "eos_token_id");
    size_t count = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_integer(id))
            return fail(ERROR_INPUT, "eos_token_id must be an id or a list of ids");
        if (json_integer_value(id) >= 0 && json_integer_value(id) <= INT32_MAX)
            ids_add(ids, (int32_t)json_integer_value(id));
    }
    return OK;
}

static Status read_end_ids(const TokenizerFiles *files, json_t **config, Ids *ids) {
    TRY(tokenizer_files_json(files, FILE_GENERATION_CONFIG, config));
    return error_context(special_add_end_ids(*config, ids), "%s",
                         tokenizer_file_name(FILE_GENERATION_CONFIG));
}

/* The token is a string, or an object with the string as its content. */
static Status named_end(const Tokenizer *tokenizer, const TokenizerFiles *files, TokenizerFile file,
                        int32_t *id) {
    json_t *config;
    TRY(tokenizer_files_json(files, file, &config));
    const json_t *value = json_object_get(config, "eos_token");
    const char *token =
        json_string_value(json_is_object(value) ? json_object_get(value, "content") : value);
    Status status = OK;
    if (token && *token && (*id = tokenizer_id(tokenizer, token)) == NO_TOKEN)
        status = fail(ERROR_INPUT, "%s: eos_token %.60s is not in tokenizer.json",
                      tokenizer_file_name(file), token);
    json_decref(config);
    return status;
}

/* Added tokens come first: merges can make any of these names out of ordinary text. */
static int32_t well_known_end(const Tokenizer *tokenizer) {
    static const char *const names[] = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"};
    int32_t ordinary = NO_TOKEN;
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (tokenizer_is_added(tokenizer, names[i]))
            return tokenizer_id(tokenizer, names[i]);
        if (ordinary == NO_TOKEN)
            ordinary = tokenizer_id(tokenizer, names[i]);
    }
    return ordinary != NO_TOKEN ? ordinary : tokenizer_id(tokenizer, "[SEP]");
}

Status special_end_of_text(const Tokenizer *tokenizer, const TokenizerFiles *files, int32_t *id) {
    *id = NO_TOKEN;
    TRY(named_end(tokenizer, files, FILE_TOKENIZER_CONFIG, id));
    if (*id == NO_TOKEN)
        TRY(named_end(tokenizer, files, FILE_SPECIAL_TOKENS, id));
    json_t *generation = NULL;
    Ids ends = {0};
    Status status = read_end_ids(files, &generation, &ends);
    if (*id == NO_TOKEN && ends.count > 0 && tokenizer_token(tokenizer, ends.items[0]))
        *id = ends.items[0];
    if (*id == NO_TOKEN)
        *id = well_known_end(tokenizer);
    json_decref(generation);
    free(ends.items);
    return status;
}

static int32_t encoders_token(const Tokenizer *tokenizer, const TokenizerSettings *settings,
                              const char *key, const char *berts, const char *robertas) {
    const char *token = settings_named_token(settings, key);
    if (!token)
        token = tokenizer_id(tokenizer, berts) != NO_TOKEN ? berts : robertas;
    return tokenizer_id(tokenizer, token);
}

Status special_padding(const Tokenizer *tokenizer, const TokenizerFiles *files, int32_t *id) {
    TokenizerSettings settings;
    Status status = settings_read(files, NULL, &settings);
    if (status == OK)
        *id = encoders_token(tokenizer, &settings, "pad_token", "[PAD]", "<pad>");
    settings_free(&settings);
    return status;
}

static Status masking_token(const Tokenizer *tokenizer, const TokenizerSettings *settings,
                            const char *key, const char *berts, const char *robertas, int32_t *id) {
    *id = encoders_token(tokenizer, settings, key, berts, robertas);
    if (*id != NO_TOKEN)
        return OK;
    return fail(ERROR_INPUT,
                "masked LM needs a tokenizer with a %s, such as %s or %s, and this one has none",
                key, berts, robertas);
}

Status special_masking(const Tokenizer *tokenizer, const TokenizerFiles *files,
                       MaskingTokens *tokens) {
    Status status;
    TokenizerSettings settings;
    TRY_OR_DONE(settings_read(files, NULL, &settings));
    TRY_OR_DONE(
        masking_token(tokenizer, &settings, "mask_token", "[MASK]", "<mask>", &tokens->mask));
    TRY_OR_DONE(masking_token(tokenizer, &settings, "cls_token", "[CLS]", "<s>", &tokens->first));
    status = masking_token(tokenizer, &settings, "sep_token", "[SEP]", "</s>", &tokens->separator);
done:
    settings_free(&settings);
    return status;
}

/* Releases `value`, and says whether the key was missing. */
static bool set_missing(json_t *object, const char *key, json_t *value) {
    if (!json_present(object, key))
        return json_object_set_new(object, key, value) == 0;
    json_decref(value);
    return false;
}

/* transformers finds a special token in any text, so naming an ordinary one would change ids. So
 * would naming one that is numbered by its place among the special tokens, or taking the place of
 * another file's name or of the class's default. */
static bool name_token(const Tokenizer *tokenizer, const TokenizerSettings *settings,
                       const char *key, int32_t id, json_t *config) {
    const char *token = tokenizer_token(tokenizer, id);
    return token && tokenizer_is_added(tokenizer, token) && id < tokenizer_file_size(tokenizer) &&
           !json_object_get(settings->named, key) &&
           set_missing(config, key, json_string_nocheck(token));
}

/* Without a class, transformers would take the model family's, and rebuild the pipeline as that. */
static Status complete_tokenizer_config(const Tokenizer *tokenizer, int32_t begin, int32_t end,
                                        TokenizerFiles *files) {
    Status status;
    TokenizerSettings settings;
    json_t *config = NULL;
    TRY_OR_DONE(settings_read(files, NULL, &settings));
    TRY_OR_DONE(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    if (tokenizer->encoder_settings) { /* its class names the special tokens */
        if (!json_present(config, "tokenizer_class")) {
            json_object_update(config, tokenizer->encoder_settings);
            tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, json_incref(config));
        }
        goto done;
    }
    bool changed = set_missing(config, "tokenizer_class", json_string("PreTrainedTokenizerFast"));
    if (changed)
        set_missing(config, "model_input_names",
                    json_pack("[s, s]", "input_ids", "attention_mask"));
    changed |= name_token(tokenizer, &settings, "bos_token", begin, config);
    changed |= name_token(tokenizer, &settings, "eos_token", end, config);
    if (changed)
        tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, json_incref(config));
done:
    json_decref(config);
    settings_free(&settings);
    return status;
}

static Status complete_generation_config(int32_t begin, int32_t end, TokenizerFiles *files) {
    json_t *config = NULL;
    Ids ends = {0};
    Status status = read_end_ids(files, &config, &ends);
    bool changed = status == OK && begin != NO_TOKEN &&
                   set_missing(config, "bos_token_id", json_integer(begin));
    if (status == OK && end != NO_TOKEN && !ids_contain(&ends, end)) {
        json_t *value = ends.count ? json_pack("[i]", end) : json_integer(end);
        for (int64_t i = 0; i < ends.count; i++)
            json_array_append_new(value, json_integer(ends.items[i]));
        json_object_set_new(config, "eos_token_id", value);
        changed = true;
    }
    if (changed)
        tokenizer_files_set_json(files, FILE_GENERATION_CONFIG, json_incref(config));
    json_decref(config);
    free(ends.items);
    return status;
}

static int32_t begin_of(const Tokenizer *tokenizer) {
    const Ids *before = &tokenizer_template(tokenizer)->before;
    return before->count > 0 ? before->items[0] : NO_TOKEN;
}

Status special_stop_at(const Tokenizer *tokenizer, int32_t end, TokenizerFiles *files) {
    return complete_generation_config(begin_of(tokenizer), end, files);
}

Status special_complete_files(const Tokenizer *tokenizer, int32_t end, TokenizerFiles *files) {
    TRY(complete_tokenizer_config(tokenizer, begin_of(tokenizer), end, files));
    return special_stop_at(tokenizer, end, files);
}
