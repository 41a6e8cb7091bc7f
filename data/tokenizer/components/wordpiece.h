/* WordPiece: a word becomes the longest token that starts it, then the longest that continues it,
 * and so on. A word that is too long, or that cannot be finished, is one unknown token. */
#pragma once

#include "base/buffers.h"
#include "data/tokenizer/components/vocabulary.h"

#define WORDPIECE_PREFIX "##"
enum { WORDPIECE_CHARACTERS = 100 };

/* Zeroed, it is of a tokenizer with another model. */
typedef struct {
    json_t *vocabulary; /* token to id */
    char *prefix;       /* of a token that continues a word */
    int32_t unknown;
    int64_t most_characters; /* of a word */
    int64_t most_bytes;      /* of a token */
} WordPiece;

/* Whether tokenizer.json's "model" is one. Older files do not name its type. */
bool wordpiece_is_model(const json_t *model);
/* Free it even if this fails. */
Status wordpiece_read(const json_t *model, WordPiece *wordpiece);
void wordpiece_free(WordPiece *wordpiece);

/* Adds the ids of a whole word. `key` is room to work in. */
void wordpiece_encode(const WordPiece *wordpiece, const char *word, int64_t bytes, Text *key,
                      Ids *ids);
