/* Reading the added tokens: their ids, and how each is found in a text. Their `entries` are the
 * objects of tokenizer.json's "added_tokens", by content. */
#pragma once

#include "data/tokenizer/components/stages.h"
#include "data/tokenizer/components/vocabulary.h"

/* Numbers those of tokenizer.json, and gives its entries; release them even if this fails. */
Status added_tokens_read(const json_t *root, Vocabulary *vocabulary, json_t **entries);
/* Numbers those of `entries` that are new. Changes nothing if it fails. */
Status added_tokens_extend(const json_t *entries, Vocabulary *vocabulary);

/* Makes them the ones that the stages find in a text. Where the normalisers change one, the object
 * `normalized` gets the bytes that it stands for. */
Status added_tokens_activate(const json_t *entries, const Vocabulary *vocabulary, Stages *stages,
                             json_t *normalized);
