/* BERT: an encoder, with a masked-LM head and perhaps one for the next sentence. */
#include "models/families/bert.h"

enum { MAX_TOKEN_TYPES = 256 };

// clang-format off
const FamilyKey bert_keys[] = {
    SHAPE_KEYS,
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_VOCABULARY),
    SIZE("type_vocab_size", encoder.token_types, MAX_TOKEN_TYPES),
    VALUE("hidden_act", KEY_ACTIVATION, feed_forward_kind),
    VALUE("layer_norm_eps", KEY_NUMBER, norm_epsilon),
    VALUE("initializer_range", KEY_NUMBER, std),
    VALUE("attention_probs_dropout_prob", KEY_RATE, attention_dropout),
    VALUE("hidden_dropout_prob", KEY_RATE, embedding_dropout),
    VALUE("hidden_dropout_prob", KEY_RATE, residual_dropout),
    {0},
};

/* Untied, the head's bias is one tensor under transformers 4 and another under 5. */
const FixedKey bert_fixed[] = {
    {"tie_word_embeddings", "true"},
    {"position_embedding_type", "\"absolute\""},
    {"is_decoder", "false"},
    {"add_cross_attention", "false"},
    {"pruned_heads", "{}"},
    {"is_causal", "false"},
    {"per_layer_config", "null"},
    {0},
};

static const FamilyNames names = {
    BERT_NAMES, .prefix = "bert.", .head = "cls.predictions.decoder",
    .carried = {"bert." BARE_POOLER, BARE_POOLER, "cls.seq_relationship."},
    .encoder.transform = "cls.predictions.transform.dense",
    .encoder.transform_norm = "cls.predictions.transform.LayerNorm",
    .encoder.head_bias = "cls.predictions",
    .encoder.pooler = "pooler.dense", .encoder.next_sentence = "cls.seq_relationship",
    .encoder.with_next_sentence = "BertForPreTraining",
};

const Family bert_family = {
    .name = "bert", .architecture = "BertForMaskedLM",
    .keys = bert_keys, .fixed = bert_fixed, .names = &names, DEFAULT_PADDING(0),
    .rope = {.spelling = ROPE_SPELLING_NONE}, .heads_divide_hidden = true,
    .defaults = {BERT_DEFAULTS, .vocabulary = 30522},
};
// clang-format on
