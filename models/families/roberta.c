/* RoBERTa: BERT with positions that count from the padding id, and no next-sentence head. */
#include "models/families/bert.h"

// clang-format off
static const FamilyNames names = {
    BERT_NAMES, .prefix = "roberta.", .head = "lm_head.decoder",
    .carried = {"roberta." BARE_POOLER, BARE_POOLER},
    .encoder.transform = "lm_head.dense", .encoder.transform_norm = "lm_head.layer_norm",
    .encoder.head_bias = "lm_head",
};

const Family roberta_family = {
    .name = "roberta", .architecture = "RobertaForMaskedLM",
    .keys = bert_keys, .fixed = bert_fixed, .names = &names, DEFAULT_PADDING(1),
    .rope = {.spelling = ROPE_SPELLING_NONE}, .heads_divide_hidden = true,
    .defaults = {BERT_DEFAULTS, .vocabulary = 50265,
                 .encoder.counts_from_padding = true, .encoder.erf_head = true},
};
// clang-format on
