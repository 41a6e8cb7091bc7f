/* What the files beside a tokenizer.json say about its ids, as transformers 5 reads them:
 * tokenizer_config.json and, unless that has added_tokens_decoder, special_tokens_map.json and
 * added_tokens.json. */
#pragma once

#include "data/tokenizer/classes.h"

typedef struct {
    const TokenizerClass *class; /* NULL unless it is one that builds its own pipeline */
    bool is_plain;               /* the class is known, and takes tokenizer.json as it is */
    /* The keys of tokenizer_config.json, then those of special_tokens_map.json where that counts,
     * then the class's default special tokens. */
    json_t *values;
    json_t *named;    /* the special tokens that have a name of their own, by that name, in order */
    json_t *extra;    /* a list of the others */
    json_t *numbered; /* added_tokens.json where it counts, or else empty */
} TokenizerSettings;

/* `implied` is the class if the files name none, or NULL. Free them even if this fails. */
Status settings_read(const TokenizerFiles *files, const TokenizerClass *implied,
                     TokenizerSettings *settings);
void settings_free(TokenizerSettings *settings);

/* The special token under a key such as "mask_token", or NULL. */
const char *settings_named_token(const TokenizerSettings *settings, const char *key);

/* Takes the added tokens of tokenizer.json, as its entries by content, and gives in the same form
 * those that transformers adds to the model, in its order. Release `added` even if this fails. */
Status settings_added_tokens(const TokenizerSettings *settings, const json_t *own, json_t **added);

/* Changes the pipeline in tokenizer.json's `root` as the settings ask, or refuses them. */
Status settings_apply(const TokenizerSettings *settings, json_t *root);
