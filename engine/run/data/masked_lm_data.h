/* A --data as masked language modelling reads it: BERT's stored examples, or else tokens. */
#pragma once

#include "checkpoint/source.h"
#include "data/examples/source.h"
#include "data/formats/dataset.h"

typedef struct {
    const ModelSource *model; /* NULL to take examples of any model */
    const char *tokenizer;    /* the flag's, or NULL */
    double mask_rate;         /* or AUTO */
    TokenHints hints;
    Reading reading;
} MaskedLmRequest;

/* As a BlendOpener. It sets `draws_masks` unless the files hold their own. Masks are made with the
 * tokenizer that prepared shards carry, or else the flag's, or else the model's. */
Status masked_lm_data_open(const MaskedLmRequest *request, const char *path, Dataset *dataset,
                           ExampleSource *examples, bool *draws_masks);
/* Refuses a --mask-rate, unless it is AUTO, for data of which no source draws masks. */
Status masked_lm_data_check_rate(double mask_rate, bool draws_masks, const char *path);
