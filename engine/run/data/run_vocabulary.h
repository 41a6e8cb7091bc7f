/* The ids of a run's tokenizer, which may be more than the model has rows for.
 *
 * The run's tokenizer is the model's own, or the training data's where that extends it or the model
 * has none, with the tokens of --add-token. run_data_open() leaves the result in
 * `RunData.vocabulary`, the same on every rank. A resumed run has only `rows`, its checkpoint's. */
#pragma once

#include "checkpoint/source.h"
#include "engine/run/data/preparing.h"

enum { MAX_KNOWN_TOKENS = LORA_MAX_TOKEN_RANGES - 1 };

typedef struct {
    int64_t size; /* one more than the tokenizer's largest id; 0 if there is no tokenizer to read */
    /* The ids from here up to `size` are unknown to the model's own tokenizer. They may lie in
     * spare rows of the embedding. If the model has no tokenizer, they are those of --add-token. */
    int64_t first_new;
    /* The embedding and the head must be given this many, which is never fewer than they have; the
     * data may hold any id below it. A token that only the
     * files beside the model's tokenizer.json name, as a padding token often is, asks for no row.
     */
    int64_t rows;
    /* With LoRA: the tokens of --add-token that have ids below `first_new`. */
    int32_t known[MAX_KNOWN_TOKENS];
    int known_count;
} RunVocabulary;

/* For a fresh start. `paths` are those of the training data's tokens. */
Status run_vocabulary_find(const ModelSource *model, const Names *paths,
                           const PreparingSettings *preparing, RunVocabulary *vocabulary);
