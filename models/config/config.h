/* A model's configuration.
 *
 * There is one transformer, and these fields are all that it knows of a model. A family (family.h)
 * only says how keys and tensor names map onto them. */
#pragma once

#include "models/config/compression.h"
#include "models/config/expert_config.h"
#include "models/config/latent_config.h"
#include "models/config/lora_config.h"
#include "models/config/rope_config.h"

/* Far above any real model, and low enough that no multiplication of sizes overflows. */
enum {
    MODEL_MAX_VOCABULARY = 1 << 24,
    MODEL_MAX_WIDTH = 1 << 20,
    MODEL_MAX_LAYERS = LORA_MAX_LAYERS,
    MODEL_MAX_HEADS = 4096,
};

typedef enum {
    MODEL_NORM_RMS,          /* x / rms(x) · weight */
    MODEL_NORM_LAYER,        /* (x − mean) / std · weight + bias */
    MODEL_NORM_RMS_PLUS_ONE, /* x / rms(x) · (1 + weight), whose weight starts at 0 */
} ModelNorm;

/* A norm of the queries and one of the keys, before the rotation. They take the model's epsilon,
 * and the weights of the first kind multiply as those of the model's norms do. */
typedef enum {
    QK_NORM_NONE,
    QK_NORM_HEAD, /* of each head by itself */
    QK_NORM_WIDE, /* of all a token's heads together */
} QkNorm;

/* A linear layer has the gated delta rule in attention's place. */
typedef enum { LAYER_FULL, LAYER_SLIDING, LAYER_LINEAR } LayerType;

typedef struct {
    int64_t key_heads, value_heads; /* the second is a multiple of the first */
    int64_t key_size, value_size;
    int64_t taps; /* of the convolution */
} DeltaSpec;

typedef enum {
    FEED_FORWARD_SWIGLU,    /* down(silu(gate(x)) · up(x)) */
    FEED_FORWARD_GELU_ERF,  /* down(gelu(up(x))), with no gate */
    FEED_FORWARD_GELU_TANH, /* the same with GELU's tanh form */
    FEED_FORWARD_GEGLU_ERF, /* down(gelu(gate(x)) · up(x)) */
    FEED_FORWARD_GEGLU_TANH,
    FEED_FORWARD_CLAMPED, /* gated, by GATE_CLAMPED */
} FeedForwardKind;

static inline bool feed_forward_is_gated(FeedForwardKind kind) {
    return kind != FEED_FORWARD_GELU_ERF && kind != FEED_FORWARD_GELU_TANH;
}

/* BERT and its kin, which learn from masked tokens. A token sees its whole document, and a branch
 * is norm(x + f(x)). The embedding has token types and a norm, and the head a transform and a bias.
 */
typedef struct {
    bool present;
    int64_t token_types;
    /* As in RoBERTa, a token's position is the padding id plus the count of the tokens so far that
     * are not padding, and a padding token's is that id. */
    bool counts_from_padding;
    bool erf_head;      /* the transform's GELU is the exact one, whatever the blocks' is */
    bool next_sentence; /* it has the pooler, and that head */
} EncoderSpec;

enum { NO_PADDING_ID = -1 };

typedef struct Family Family;

/* Attention is causal, except in an encoder. */
typedef struct {
    const Family *family;
    int64_t vocabulary, hidden, feed_forward, layers, heads, kv_heads, head_size;
    int64_t max_positions; /* advice, except with learned positions, which end there */
    bool tied;
    EncoderSpec encoder;

    ModelNorm norm; /* of the blocks and the head */
    double norm_epsilon;
    FeedForwardKind feed_forward_kind;
    const char *gelu_name; /* as config.json has it, for the export; NULL for the usual one */
    /* Which matmuls add a bias: Q, K and V; attention's output; gate, up and down. */
    bool qkv_bias, output_bias, feed_forward_bias;
    /* x + attention(norm₁(x)) + feed_forward(norm₂(x)), rather than one after the other. */
    bool parallel_residual;
    /* A branch is x + post(f(pre(x))). By default it has only the first of these two norms. */
    bool no_pre_norms, post_norms;
    bool sinks;        /* as AttentionSpec has it */
    LatentSpec latent; /* of every layer, whose head size is then a whole key's */
    QkNorm qk_norm;
    bool gated_attention; /* its result is multiplied by the sigmoid of a second query */
    double qkv_clip; /* after those norms, queries, keys and values stay within it; 0 for none */

    /* Each of these is 0 where the model has none. */
    double embedding_factor, branch_factor, logit_divisor;
    bool embedding_by_root;      /* the factor is √hidden, rounded to the type of the weights */
    double score_factor;         /* in place of 1 / √head_size */
    int64_t score_size;          /* in place of the head's size under that root */
    double score_cap, logit_cap; /* c, where x becomes c · tanh(x / c) */

    /* The size of a head and the count of GQA heads in full layers, where that is their own; or 0.
     */
    int64_t full_head_size, full_kv_heads;
    bool values_from_keys; /* in full layers, one matmul gives both */
    bool value_norm;       /* an RMSNorm of each value head, with no weight */
    /* So many layers, the last, take their keys and values from the last earlier one of their type.
     */
    int64_t kv_borrowers;
    bool wide_borrowers; /* their MLPs are twice as wide */
    /* Each layer has an input of this size for each token, or 0, and a third branch that takes it.
     * The table that those come from has a vocabulary of its own, which is no smaller. */
    int64_t layer_input_size, layer_input_vocabulary;
    bool layer_scalars; /* a block's output is multiplied by a number that never trains */

    /* A row of a table is added to each token's embedding. Nothing is rotated then. */
    bool learned_positions;
    /* The leading dimensions of a head that are rotated, i with i + rotary_size / 2. Even. */
    int64_t rotary_size;
    RopeConfig rope;
    /* The same for sliding layers, if they have settings of their own; otherwise 0. */
    int64_t sliding_rotary_size;
    RopeConfig sliding_rope;
    bool unrotated[MODEL_MAX_LAYERS];

    uint8_t layer_types[MODEL_MAX_LAYERS]; /* each a LayerType */
    /* In a sliding layer, query i sees key j where 0 ≤ i − j < window. Use model_window(). */
    int64_t window;
    DeltaSpec delta; /* of the linear layers */

    /* Use model_has_experts(): from the first sparse layer on, every sparse_step-th layer has them,
     * unless its bit in dense_layers is set. A step of 0 is 1. */
    ExpertSpec experts;
    int64_t first_sparse_layer, sparse_step;
    uint8_t dense_layers[MODEL_MAX_LAYERS / 8];

    /* Rates below 1, for training only: of the embedding, positions included; of attention's
     * probabilities; and of each of a block's two branches, bias included, before it is added. */
    double embedding_dropout, attention_dropout, residual_dropout;

    double std; /* of fresh weights */
    /* The token whose look-ups give its row of an embedding no gradient, or NO_PADDING_ID. */
    int64_t padding_id;
    /* Carried through to the export: the special token ids, as the text of a JSON object. */
    char special_tokens[256];

    /* These three are no part of a config.json. */
    int64_t grown_from; /* the vocabulary before tokens were added, or 0 */
    LoraConfig lora;
    Compression compression;
} ModelConfig;

/* Where a layer's keys and values come from. */
typedef struct {
    enum { KV_PROJECTED, KV_VALUES_FROM_KEYS, KV_BORROWED } origin;
    bool value_norm;
    /* The layer that lends its own, and the last of those that borrow them, on this loan. */
    bool lends, borrows_last;
    int loan;
} KvSpec;

enum { KV_LOANS = 2 }; /* one for full layers and one for sliding ones */

typedef struct {
    int64_t heads, kv_heads, head_size;
    KvSpec kv;
    int64_t value_size; /* 0 for the head size */
    int64_t window;     /* 0 to see all earlier keys */
    bool bidirectional; /* it sees the later keys too */
    double scale;       /* of the scores; 0 for 1 / √head_size */
    double soft_cap;    /* on the scaled scores, or 0 */
    bool sinks;         /* each head's softmax has one more score, a parameter */
    int64_t rotary_size;
    bool sliding_rope;  /* it takes the table of the sliding layers' own settings */
    int64_t long_after; /* a document that is longer takes LongRoPE's other table; 0 for never */
    QkNorm qk_norm;
    double clip;
    bool gated; /* a gate for each query lies between the queries and the keys */
    bool qkv_bias, output_bias;
    double dropout;
} AttentionSpec;

/* Where the keys begin in a row of the QKV matmul's result. */
static inline int64_t attention_key_column(const AttentionSpec *spec) {
    return (spec->gated ? 2 : 1) * spec->heads * spec->head_size;
}

static inline int64_t attention_value_size(const AttentionSpec *spec) {
    return spec->value_size ? spec->value_size : spec->head_size;
}

typedef struct {
    FeedForwardKind kind;
    int64_t width;
    bool bias;
} FeedForwardSpec;

/* What a block's first branch is. */
typedef enum {
    MIXER_ATTENTION,
    MIXER_DELTA,
    MIXER_LATENT, /* attention whose heads come from latents */
} MixerKind;

/* What one block is made of. A block knows its spec, and assumes nothing of the others'. */
typedef struct {
    MixerKind mixer;
    AttentionSpec attention;
    DeltaSpec delta;
    LatentSpec latent;
    FeedForwardSpec feed_forward;
    ExpertSpec experts; /* if there are any, they take only its kind from feed_forward */
    bool parallel_residual;
    double residual_dropout;
    bool no_pre_norms, post_norms;
    double branch_factor; /* 0 for none */
    bool normed_residual; /* as Block has it */
    int64_t input_size;   /* of its third branch, or 0 */
    bool scalar;
} LayerSpec;

static inline bool model_is_gated(const ModelConfig *config) {
    return feed_forward_is_gated(config->feed_forward_kind);
}

static inline bool model_is_encoder(const ModelConfig *config) {
    return config->encoder.present;
}

#define ENCODER_TARGET_SHARE 0.15

/* The share of the tokens that a plan expects to reach the head: all, or BERT's masked ones. */
static inline double model_target_share(const ModelConfig *config) {
    return model_is_encoder(config) ? ENCODER_TARGET_SHARE : 1;
}

/* The row of the learned positions that a document's first token takes. */
static inline int64_t model_first_position(const ModelConfig *config) {
    return config->encoder.counts_from_padding ? config->padding_id + 1 : 0;
}

/* The longest document that its positions are meant for. */
static inline int64_t model_max_length(const ModelConfig *config) {
    return config->max_positions - model_first_position(config);
}

/* 0 where the layer sees all earlier keys. */
static inline int64_t model_window(const ModelConfig *config, int layer) {
    return config->layer_types[layer] == LAYER_SLIDING ? config->window : 0;
}

bool model_has_delta_layers(const ModelConfig *config);
bool model_has_experts(const ModelConfig *config, int layer);
int model_expert_layers(const ModelConfig *config);

/* A sequence that is longer than this is rotated otherwise, all of it; 0 for never. */
static inline int64_t model_long_after(const ModelConfig *config) {
    return config->rope.kind == ROPE_LONG ? config->rope.original_positions : 0;
}

static inline bool model_borrows_kv(const ModelConfig *config, int layer) {
    return layer >= config->layers - config->kv_borrowers;
}

LayerSpec model_layer(const ModelConfig *config, int layer);

/* Whether tensors of one fit the other. */
bool model_config_same_shape(const ModelConfig *a, const ModelConfig *b);

/* Refuses a sequence that is longer than the learned positions. */
Status model_check_length(const ModelConfig *config, int64_t seq_len);

/* Whether the model can be split over this many tensor ranks, and how many of them then share a
 * GQA head. */
bool model_splits_over(const ModelConfig *config, int ranks);
int model_kv_replicas(const ModelConfig *config, int ranks);
