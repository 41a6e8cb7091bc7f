#include "data/tokenizer/components/added_tokens.h"

#include <stdlib.h>

#include "data/tokenizer/components/component.h"
#include "data/tokenizer/text/json_python.h"

/* The search for added tokens takes up to this many steps at each byte of a text. */
enum { MAX_ADDED_BYTES = 1024 };

static Status read_entry(const char *content, const json_t *json, AddedToken *token,
                         bool *normalized) {
    bool single_word = false;
    TRY(component_check_keys(json, "id content single_word lstrip rstrip normalized special"));
    TRY(json_optional_boolean(json, "single_word", &single_word));
    TRY(json_optional_boolean(json, "lstrip", &token->strips_left));
    TRY(json_optional_boolean(json, "rstrip", &token->strips_right));
    TRY(json_optional_boolean(json, "normalized", normalized));
    if (single_word)
        return fail(ERROR_INPUT, "single_word is not supported");
    if (strlen(content) > MAX_ADDED_BYTES)
        return fail(ERROR_INPUT, "content has more than %d bytes", MAX_ADDED_BYTES);
    return OK;
}

/* As in the tokenizers library, the id in the file does not count: a token that the model lacks
 * takes the next one after the model's. */
static Status number(const json_t *entries, const json_t *model, json_t *ids) {
    int32_t next = (int32_t)json_object_size(model);
    const char *content;
    json_t *entry;
    json_object_foreach((json_t *)entries, content, entry) {
        TRY(error_context(read_entry(content, entry, &(AddedToken){0}, &(bool){false}),
                          "added token \"%.60s\"", content));
        int32_t id = vocabulary_find(model, content);
        if (*content)
            json_object_set_new_nocheck(ids, content, json_integer(id == NO_TOKEN ? next++ : id));
    }
    return OK;
}

/* A token that is listed twice has its first place and its last settings. */
Status added_tokens_read(const json_t *root, Vocabulary *vocabulary, json_t **entries) {
    const json_t *list = json_present(root, "added_tokens");
    *entries = json_object();
    if (list && !json_is_array(list))
        return fail(ERROR_INPUT, "added_tokens must be a list");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *content;
        json_t *entry = json_array_get(list, i);
        TRY(error_context(component_string(entry, "content", &content), "added_tokens[%zu]", i));
        json_object_set_nocheck(*entries, content, entry);
    }
    return number(*entries, vocabulary->model, vocabulary->added);
}

/* The model was trained with the ids of tokenizer.json, so none of those may change its meaning. */
static Status check_same(const json_t *ids, const Vocabulary *vocabulary) {
    const char *content;
    json_t *id;
    json_object_foreach((json_t *)ids, content, id) {
        const char *holder = vocabulary_token(vocabulary, json_integer_value(id));
        int32_t own = vocabulary_id(vocabulary, content);
        if ((holder || own != NO_TOKEN) && own != json_integer_value(id))
            return fail(ERROR_INPUT,
                        "transformers would give \"%.60s\" the id %lld, which is \"%.60s\" in "
                        "tokenizer.json; list the same added tokens in every file",
                        content, json_integer_value(id), holder ? holder : "");
    }
    return OK;
}

Status added_tokens_extend(const json_t *entries, Vocabulary *vocabulary) {
    json_t *ids = json_object();
    Status status = number(entries, vocabulary->model, ids);
    if (status == OK)
        status = check_same(ids, vocabulary);
    if (status == OK)
        json_object_update_missing(vocabulary->added, ids);
    json_decref(ids);
    return status;
}

static Status activate(const char *content, const json_t *entry, int32_t id, Stages *stages,
                       json_t *normalized) {
    AddedToken token = {.id = id};
    bool is_normalized = false;
    TRY(read_entry(content, entry, &token, &is_normalized));
    Status status = OK;
    int64_t bytes;
    char *raw = json_python_bytes(content, &bytes);
    if (is_normalized) {
        Text text = stages_normalize(stages, raw, bytes);
        if (text.bytes == 0)
            status = fail(ERROR_INPUT, "the normaliser leaves nothing of it");
        else
            token_trie_insert(&stages->added_normalized, text.data, text.bytes, token);
        if (text.bytes != bytes || memcmp(text.data, raw, (size_t)bytes) != 0)
            json_object_set_new_nocheck(normalized, content,
                                        json_stringn(text.data, (size_t)text.bytes));
        free(text.data);
    } else {
        token_trie_insert(&stages->added_raw, raw, bytes, token);
    }
    free(raw);
    return status;
}

Status added_tokens_activate(const json_t *entries, const Vocabulary *vocabulary, Stages *stages,
                             json_t *normalized) {
    const char *content;
    json_t *entry;
    json_object_foreach((json_t *)entries, content, entry) {
        if (*content)
            TRY(error_context(
                activate(content, entry, vocabulary_id(vocabulary, content), stages, normalized),
                "added token \"%.60s\"", content));
    }
    return OK;
}
