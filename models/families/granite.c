/* Granite: Llama with factors on the embedding, the branches, the scores and the logits. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {
    DECODER_KEYS, GATE_KEY("hidden_act"), ATTENTION_BIAS_KEY, MLP_BIAS_KEY,
    VALUE("embedding_multiplier", KEY_FACTOR, embedding_factor),
    VALUE("residual_multiplier", KEY_FACTOR, branch_factor),
    VALUE("attention_multiplier", KEY_FACTOR, score_factor),
    VALUE("logits_scaling", KEY_FACTOR, logit_divisor),
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family granite_family = {
    .name = "granite", .architecture = "GraniteForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names,
    .defaults = {LLAMA_DEFAULTS, .max_positions = 2048, .embedding_factor = 1, .branch_factor = 1,
                 .score_factor = 1, .logit_divisor = 1},
};
// clang-format on
