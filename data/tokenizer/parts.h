/* What a Tokenizer is made of, for the files of this folder alone.
 *
 * A text flows through a list of stages and then through BPE. Between stages it is a series of
 * pieces, which no later stage joins; added tokens and splitting patterns end them. */
#pragma once

#include "base/unicode.h"
#include "data/tokenizer/added.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pattern.h"

enum { MAX_STAGES = 32 };

typedef enum {
    STAGE_ADDED,
    STAGE_NFC,
    STAGE_PREPEND,
    STAGE_REPLACE,
    STAGE_SPLIT,
} StageKind;

typedef struct {
    StageKind kind;
    const AddedTokens *added;
    Character from, to;       /* REPLACE; PREPEND puts `to` before each piece, */
    bool unless_there;        /* unless the piece starts with it, */
    bool first_only;          /* or before the text's first piece alone */
    Pattern *pattern;         /* SPLIT makes a piece of each match and of each gap, */
    bool no_matches, no_gaps; /* or drops one of the two */
} Stage;

typedef struct {
    bool joins_with_spaces; /* there is no decoder */
    bool byte_level, byte_fallback;
    Character from, to;  /* replaced in each token, */
    bool drops_in_first; /* but dropped from the first */
    Character strip;     /* taken from the start of the text, */
    int64_t strip_count; /* up to this many times */
} Decoding;

struct Tokenizer {
    bool raw_bytes;
    Bpe bpe;
    json_t *added_ids;   /* token to id */
    json_t *added;       /* the entries, by content, of those that are found in a text */
    const char **tokens; /* [size]; they belong to `bpe` and `added_ids` */
    json_t *normalized;  /* added token to the bytes that it stands for, where they differ */
    int32_t size;
    AddedTokens added_raw, added_normalized;
    Stage stages[MAX_STAGES];
    int stage_count;
    int normalized_stage; /* the one that takes added_normalized, after all the normalisers */
    Template template;
    Decoding decoding;
    char fingerprint[17];
    int32_t file_size; /* these two are of the tokens in tokenizer.json alone */
    char file_fingerprint[17];
    Failure refusal; /* of a setting in the files beside it */
};

/* Each reads its keys of tokenizer.json. */
Status pipeline_read(const json_t *root, Tokenizer *tokenizer);
/* Numbers the added tokens of tokenizer.json, and gives its entries by content; release them even
 * if this fails. */
Status added_tokens_read(const json_t *root, Tokenizer *tokenizer, json_t **entries);
Status template_read(const json_t *root, Tokenizer *tokenizer);
Status decoding_read(const json_t *root, Decoding *decoding);

/* Numbers those of `entries` that are new. Changes nothing if it fails. */
Status added_tokens_extend(const json_t *entries, Tokenizer *tokenizer);
/* Makes them the ones that are found in a text, once the pipeline has been read. */
Status added_tokens_activate(const json_t *entries, Tokenizer *tokenizer);

/* Adds what the normalisers make of `text` to `result`. */
Status text_normalize(const Tokenizer *tokenizer, const char *text, int64_t bytes, Text *result);

/* Adds the files with which transformers gives the ids of `bytes`. */
void bytes_tokenizer_files(TokenizerFiles *files);
