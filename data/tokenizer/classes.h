/* The tokenizer classes of transformers 5 that go with the model families. Each takes only the
 * vocabulary, the merges and the template from tokenizer.json, and builds its own pipeline. */
#pragma once

#include "data/tokenizer/files.h"

typedef enum {
    PIPELINE_BYTE_LEVEL,
    PIPELINE_METASPACE, /* byte fallback, with a mark for each space and one before the text */
    PIPELINE_MARKS,     /* the same without that one */
    PIPELINE_WORDPIECE,
} ClassPipeline;

typedef struct {
    const char *name;
    const char *defaults; /* its special tokens, as JSON */
    ClassPipeline pipeline;
    bool has_nfc;
    const char *pattern; /* NULL for the one that ByteLevel has built in */
    bool resets_special; /* special tokens lose lstrip, rstrip and normalized */
} TokenizerClass;

/* Takes a tokenizer_class, with or without "Fast". NULL for any other. */
const TokenizerClass *class_named(const char *name);
/* Whether it is the class that takes tokenizer.json as it is. */
bool class_is_plain(const char *name);

/* Whether transformers takes that class for a model of this type, whichever the files name. */
bool class_is_overruled(const char *model_type);

/* Why transformers takes a class. */
typedef enum {
    CLASS_NAMED,   /* tokenizer_config.json names it */
    CLASS_IMPLIED, /* that names none, and it is the model type's */
    CLASS_FORCED,  /* it is the model type's, whatever is named */
} ClassReason;

/* Gives the class with which transformers loads the files beside a model of this type, if that
 * class splits text otherwise than Tessera does, or else NULL. */
Status class_that_differs(const char *model_type, const TokenizerFiles *files,
                          const TokenizerClass **class, ClassReason *reason);

/* The rest take the root of a tokenizer.json. */

/* BertTokenizer if the model is WordPiece, for files that name no class; or else NULL. */
const TokenizerClass *class_of_wordpiece(const json_t *root);
/* If the pipeline is BERT's or RoBERTa's and has their special tokens: the keys with which a
 * tokenizer_config.json makes transformers build that pipeline. Or else NULL. */
json_t *class_encoder_settings(const json_t *root);
/* Gives a BertNormalizer those of BertTokenizer's settings that `values` has. */
Status class_set_bert_normalizer(const json_t *values, json_t *root);

/* Whether a space is put before a text. */
bool class_has_prefix(const json_t *root);
/* Changes that, if the pipeline is the byte-level class's. */
bool class_set_prefix(const TokenizerClass *class, json_t *root, bool prefix);
/* Gives a byte-fallback tokenizer the pipeline of LlamaTokenizer. */
void class_set_metaspace(json_t *root, bool prefix, bool legacy);
/* Whether fix_mistral_regex could replace the pattern. */
bool class_would_fix_pattern(const json_t *root);
