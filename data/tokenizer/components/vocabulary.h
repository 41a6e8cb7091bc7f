/* Tokens and their ids: the model's, and those that are added to it. */
#pragma once

#include "base/json.h"

enum { NO_TOKEN = -1, MAX_TOKEN_ID = (1 << 24) - 1 };

typedef struct {
    json_t *model;       /* token to id; it belongs to the model */
    json_t *added;       /* token to id */
    const char **tokens; /* [size]; they belong to `model` and `added` */
    int32_t size;
    char fingerprint[17]; /* of the token of each id */
} Vocabulary;

/* Takes a reference to the "vocab" of tokenizer.json's "model". Release it even if this fails. */
Status vocabulary_read_model(const json_t *model, json_t **ids);

/* In an object of tokens and their ids, or NO_TOKEN. */
static inline int32_t vocabulary_find(const json_t *ids, const char *token) {
    const json_t *id = json_object_get(ids, token);
    return id ? (int32_t)json_integer_value(id) : NO_TOKEN;
}

/* Sets `tokens`, `size` and `fingerprint`. Call it again after `added` has grown. */
Status vocabulary_list(Vocabulary *vocabulary);
void vocabulary_free(Vocabulary *vocabulary);

/* NULL for an id that has none. */
const char *vocabulary_token(const Vocabulary *vocabulary, int64_t id);
/* The reverse, or NO_TOKEN. */
int32_t vocabulary_id(const Vocabulary *vocabulary, const char *token);
