/* What a text flows through before the model: the searches for added tokens, the normalisers and
 * the pre-tokenisers, as one list. Between stages it is a series of pieces, which no later stage
 * joins; added tokens and splitting patterns end them. */
#pragma once

#include "base/json.h"
#include "base/unicode.h"
#include "data/tokenizer/text/bert_text.h"
#include "data/tokenizer/text/normal_forms.h"
#include "data/tokenizer/text/pattern.h"
#include "data/tokenizer/text/token_trie.h"

enum { MAX_STAGES = 32 };

typedef enum {
    STAGE_ADDED,
    STAGE_NORMAL_FORM,
    STAGE_CHARACTERS,
    STAGE_PREPEND,
    STAGE_REPLACE,
    STAGE_SPLIT,
    STAGE_WORDS, /* drops white space, and makes a piece of each word and punctuation mark */
} StageKind;

typedef struct {
    StageKind kind;
    const TokenTrie *added;
    NormalForm form;
    CharacterRules rules;
    Character from, to;       /* REPLACE; PREPEND puts `to` before each piece, */
    bool unless_there;        /* unless the piece starts with it, */
    bool first_only;          /* or before the text's first piece alone */
    Pattern *pattern;         /* SPLIT makes a piece of each match and of each gap, */
    bool no_matches, no_gaps; /* or drops one of the two, */
    bool joins;               /* or adds each match to the gap before it */
} Stage;

/* Its stages point into it, so it stays in place. */
typedef struct {
    Stage items[MAX_STAGES];
    int count;
    TokenTrie added_raw, added_normalized;
    int normalized_stage; /* the one that takes added_normalized, after all the normalisers */
    bool byte_level;      /* BPE is to take the pieces as bytes */
} Stages;

/* Reads tokenizer.json's "normalizer" and "pre_tokenizer" into zeroed stages, and leaves the tries
 * empty. Free them even if this fails. */
Status stages_read(const json_t *root, Stages *stages);
void stages_free(Stages *stages);

/* Adds to `result` what a normaliser's stage makes of a text. Whether PREPEND applies
 * is for the caller to say. */
void stage_rewrite(const Stage *stage, const char *text, int64_t bytes, Text *result);
/* What the normalisers make of a whole text that is not empty. The caller frees its data. */
Text stages_normalize(const Stages *stages, const char *text, int64_t bytes);
