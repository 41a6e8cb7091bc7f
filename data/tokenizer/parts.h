/* What a Tokenizer is made of, for the files of this folder alone. */
#pragma once

#include "data/tokenizer/components/bpe.h"
#include "data/tokenizer/components/decoding.h"
#include "data/tokenizer/components/stages.h"
#include "data/tokenizer/components/template.h"
#include "data/tokenizer/components/wordpiece.h"

struct Tokenizer {
    bool raw_bytes;
    Bpe bpe; /* the model is one of these two, and the other is zeroed */
    WordPiece wordpiece;
    Vocabulary vocabulary;
    json_t *added;      /* the entries, by content, of the added tokens that are found in a text */
    json_t *normalized; /* added token to the bytes that it stands for, where they differ */
    Stages stages;
    Template template;
    Decoding decoding;
    int32_t file_size; /* these two are of the tokens in tokenizer.json alone */
    char file_fingerprint[17];
    json_t *encoder_settings; /* from class_encoder_settings() */
    Failure refusal;          /* of a setting in the files beside it */
};
