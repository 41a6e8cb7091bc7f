#include "data/tokenizer/components/wordpiece.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/components/component.h"
#include "data/tokenizer/text/json_python.h"

bool wordpiece_is_model(const json_t *model) {
    const char *type = json_string_value(json_object_get(model, "type"));
    return type ? strcmp(type, "WordPiece") == 0
                : json_present(model, "max_input_chars_per_word") != NULL;
}

Status wordpiece_read(const json_t *model, WordPiece *wordpiece) {
    const char *prefix, *unknown, *token;
    json_t *id;
    TRY(component_check_keys(model,
                             "vocab unk_token continuing_subword_prefix max_input_chars_per_word"));
    TRY(component_string(model, "continuing_subword_prefix", &prefix));
    TRY(component_string(model, "unk_token", &unknown));
    TRY(json_need_integer(model, "max_input_chars_per_word", 0, INT64_MAX,
                          &wordpiece->most_characters));
    TRY(vocabulary_read_model(model, &wordpiece->vocabulary));
    wordpiece->prefix = memory_format("%s", prefix);
    wordpiece->unknown = vocabulary_find(wordpiece->vocabulary, unknown);
    if (wordpiece->unknown == NO_TOKEN)
        return fail(ERROR_INPUT, "unk_token \"%.60s\" is not in vocab", unknown);
    json_object_foreach(wordpiece->vocabulary, token, id) {
        wordpiece->most_bytes = max64(wordpiece->most_bytes, (int64_t)strlen(token));
    }
    return OK;
}

void wordpiece_free(WordPiece *wordpiece) {
    json_decref(wordpiece->vocabulary);
    free(wordpiece->prefix);
    *wordpiece = (WordPiece){0};
}

/* The longest token at `*at`, which moves past it, or NO_TOKEN. */
static int32_t longest_token(const WordPiece *wordpiece, const char *word, int64_t bytes,
                             int64_t *at, Text *key) {
    int64_t end = *at;
    key->bytes = 0;
    text_add(key, wordpiece->prefix, *at > 0 ? (int64_t)strlen(wordpiece->prefix) : 0);
    while (end < bytes && key->bytes < wordpiece->most_bytes) {
        int64_t start = end;
        if (utf8_next(word, &end) == 0)
            text_add(key, SPELT_NUL, sizeof SPELT_NUL - 1);
        else
            text_add(key, word + start, end - start);
    }
    for (; end > *at; utf8_previous(word, &end)) {
        int32_t id = vocabulary_find(wordpiece->vocabulary, key->data);
        if (id != NO_TOKEN) {
            *at = end;
            return id;
        }
        utf8_previous(key->data, &key->bytes);
        key->data[key->bytes] = '\0';
    }
    return NO_TOKEN;
}

void wordpiece_encode(const WordPiece *wordpiece, const char *word, int64_t bytes, Text *key,
                      Ids *ids) {
    int64_t before = ids->count, characters = 0;
    for (int64_t i = 0; i < bytes; i++)
        characters += !utf8_continues(word[i]);
    for (int64_t at = 0; at < bytes;) {
        int32_t id = characters > wordpiece->most_characters
                         ? NO_TOKEN
                         : longest_token(wordpiece, word, bytes, &at, key);
        if (id == NO_TOKEN) {
            ids->count = before;
            ids_add(ids, wordpiece->unknown);
            return;
        }
        ids_add(ids, id);
    }
}
