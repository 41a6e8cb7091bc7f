/* What a Tokenizer is made of, for the files of this folder alone. */
#pragma once

#include "data/tokenizer/components/decoding.h"
#include "data/tokenizer/components/stages.h"
#include "data/tokenizer/components/template.h"

struct Tokenizer {
    bool raw_bytes;
    Bpe bpe;
    Vocabulary vocabulary;
    json_t *added;      /* the entries, by content, of the added tokens that are found in a text */
    json_t *normalized; /* added token to the bytes that it stands for, where they differ */
    Stages stages;
    Template template;
    Decoding decoding;
    int32_t file_size; /* these two are of the tokens in tokenizer.json alone */
    char file_fingerprint[17];
    Failure refusal; /* of a setting in the files beside it */
};
