#include "data/tokenizer/adding.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/tokenizer/parts.h"

static json_t *entry_of(const char *content, int32_t id, const json_t *settings, bool special) {
    bool normalized = json_is_true(json_object_get(settings, "normalized"));
    return json_pack("{s:i, s:o, s:b, s:b, s:b, s:b, s:b}", "id", id, "content",
                     json_string_nocheck(content), "single_word", false, "lstrip",
                     json_is_true(json_object_get(settings, "lstrip")), "rstrip",
                     json_is_true(json_object_get(settings, "rstrip")), "normalized", normalized,
                     "special", special);
}

static const char *content_of(const json_t *entry) {
    return json_string_value(json_object_get(entry, "content"));
}

static int32_t id_of(const json_t *entry) {
    return (int32_t)json_integer_value(json_object_get(entry, "id"));
}

/* Every added token, the new ones last, and their texts in `fresh`. Ids come from the order of a
 * list, so a token that only some files have must come before the new ones in all of them. */
static json_t *list_entries(const Tokenizer *tokenizer, const Names *tokens, json_t *fresh) {
    json_t *entries = json_array(), *seen = json_object();
    int32_t next = tokenizer_size(tokenizer);
    for (int32_t id = 0; id < next; id++) {
        const char *token = tokenizer_token(tokenizer, id);
        if (token && tokenizer_is_added(tokenizer, token))
            json_array_append_new(entries,
                                  entry_of(token, id, json_object_get(tokenizer->added, token),
                                           tokenizer_is_special(tokenizer, id)));
    }
    for (int i = 0; i < tokens->count; i++) {
        const char *token = tokens->items[i];
        if (tokenizer_is_added(tokenizer, token) || json_object_get(seen, token))
            continue;
        int32_t id = tokenizer_id(tokenizer, token);
        json_array_append_new(entries, entry_of(token, id == NO_TOKEN ? next++ : id, NULL, true));
        json_array_append_new(fresh, json_string(token));
        json_object_set_new(seen, token, json_true());
    }
    json_decref(seen);
    return entries;
}

static void update_tokenizer(const json_t *entries, json_t *root) {
    json_t *known = json_object();
    if (!json_present(root, "added_tokens"))
        json_object_set_new(root, "added_tokens", json_array());
    json_t *list = json_object_get(root, "added_tokens");
    for (size_t i = 0; i < json_array_size(list); i++)
        json_object_set_new_nocheck(known, content_of(json_array_get(list, i)), json_true());
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (!json_object_get(known, content_of(json_array_get(entries, i))))
            json_array_append(list, json_array_get(entries, i));
    json_decref(known);
}

static void update_decoder(const json_t *entries, json_t *decoder) {
    for (size_t i = 0; decoder && i < json_array_size(entries); i++) {
        json_t *entry = json_array_get(entries, i);
        Path key = path_format("%d", id_of(entry));
        if (json_object_get(decoder, key.text))
            continue;
        json_t *copy = json_copy(entry);
        json_object_del(copy, "id");
        json_object_set_new(decoder, key.text, copy);
    }
}

/* Says whether the file has a list. The second name is the older, which every version reads. */
static bool update_special(json_t *fresh, json_t *config) {
    return json_array_extend(json_object_get(config, "extra_special_tokens"), fresh) == 0 ||
           json_array_extend(json_object_get(config, "additional_special_tokens"), fresh) == 0;
}

static Status update_file(TokenizerFile file, const json_t *entries, json_t *fresh, bool *listed,
                          TokenizerFiles *files) {
    json_t *root;
    if (!files->data[file])
        return OK;
    TRY(tokenizer_files_json(files, file, &root));
    if (file == FILE_TOKENIZER)
        update_tokenizer(entries, root);
    if (file == FILE_SPECIAL_TOKENS)
        *listed = update_special(fresh, root);
    if (file == FILE_TOKENIZER_CONFIG) {
        json_t *decoder = json_object_get(root, "added_tokens_decoder");
        update_decoder(entries, decoder);
        /* A new list would hide that of special_tokens_map.json, as a decoder does anyway. */
        if (!update_special(fresh, root) && (decoder || !*listed))
            json_object_set(root, "additional_special_tokens", fresh);
    }
    for (size_t i = 0; file == FILE_ADDED_TOKENS && i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        json_object_set_nocheck(root, content_of(entry), json_object_get(entry, "id"));
    }
    tokenizer_files_set_json(files, file, root);
    return OK;
}

static Status reopen(const TokenizerFiles *files, const json_t *entries, Tokenizer **tokenizer) {
    tokenizer_close(*tokenizer);
    *tokenizer = NULL;
    TRY(tokenizer_open(files, tokenizer));
    TRY(tokenizer_check_settings(*tokenizer));
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        if (tokenizer_id(*tokenizer, content_of(entry)) != id_of(entry) ||
            !tokenizer_is_added(*tokenizer, content_of(entry)))
            return fail(ERROR_INPUT,
                        "the tokenizer's files disagree about the id of \"%.60s\"; load and save "
                        "it with transformers first",
                        content_of(entry));
    }
    return OK;
}

static Status add_tokens(const Names *tokens, TokenizerFiles *files, Tokenizer **tokenizer) {
    static const TokenizerFile changed[] = {FILE_TOKENIZER, FILE_SPECIAL_TOKENS,
                                            FILE_TOKENIZER_CONFIG, FILE_ADDED_TOKENS};
    for (int i = 0; i < tokens->count; i++) {
        int64_t bytes = (int64_t)strlen(tokens->items[i]);
        if (bytes == 0 || utf8_valid_bytes(tokens->items[i], bytes) != bytes)
            return fail(ERROR_INPUT, "a token must be text in UTF-8");
    }
    TRY(tokenizer_check_settings(*tokenizer));
    Status status = OK;
    bool listed = false;
    json_t *fresh = json_array(), *entries = list_entries(*tokenizer, tokens, fresh);
    if (json_array_size(fresh) == 0)
        goto done;
    for (int i = 0; i < COUNT_OF(changed); i++)
        TRY_OR_DONE(update_file(changed[i], entries, fresh, &listed, files));
    status = reopen(files, entries, tokenizer);
done:
    json_decref(entries);
    json_decref(fresh);
    return status;
}

Status tokenizer_add_tokens(const Names *tokens, TokenizerFiles *files, Tokenizer **tokenizer) {
    return tokens->count ? error_context(add_tokens(tokens, files, tokenizer), "--add-token") : OK;
}

Status tokenizer_check_new(const Tokenizer *tokenizer, const Names *tokens, bool may_exist) {
    for (int i = 0; i < tokens->count; i++) {
        const char *token = tokens->items[i];
        for (int j = 0; j < i; j++)
            if (strcmp(token, tokens->items[j]) == 0)
                return fail(ERROR_INPUT, "--add-token %s is given twice", shell_quoted(token).text);
        if (!may_exist && tokenizer_is_added(tokenizer, token))
            return fail(ERROR_INPUT,
                        "--add-token %s has no effect: the tokenizer has that token, with the id "
                        "%d. Leave it out",
                        shell_quoted(token).text, tokenizer_id(tokenizer, token));
    }
    return OK;
}
