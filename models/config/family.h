/* A family is a table that maps one of transformers' model types onto the decoder: the keys of its
 * config.json, their defaults, and its tensors' names. models/families has a file for each. */
#pragma once

#include <stddef.h>

#include "models/config/layer_config.h"
#include "shard/parallel/tensor_table.h"

/* The roles of a block's modules. A bias has its weight's. */
typedef enum {
    BLOCK_ATTENTION_NORM,
    BLOCK_FEED_FORWARD_NORM,
    BLOCK_QUERY,
    BLOCK_QUERY_GATE, /* with gated_attention: each head's follows its query in files */
    BLOCK_KEY,
    BLOCK_VALUE,
    BLOCK_OUTPUT,
    BLOCK_GATE, /* if model_is_gated() */
    BLOCK_UP,
    BLOCK_DOWN,
    BLOCK_QUERY_NORM, /* with qk_norm */
    BLOCK_KEY_NORM,
    BLOCK_SINKS, /* [heads] */

    BLOCK_DELTA_QKV, /* of a gated delta layer */
    BLOCK_DELTA_Z,
    BLOCK_DELTA_B,
    BLOCK_DELTA_A,
    BLOCK_DELTA_OUTPUT,
    BLOCK_DELTA_CONV,
    BLOCK_DELTA_DT_BIAS,
    BLOCK_DELTA_A_LOG,
    BLOCK_DELTA_NORM,

    BLOCK_QUERY_DOWN, /* latent attention's, which also has the output and may have the query */
    BLOCK_QUERY_LATENT_NORM,
    BLOCK_QUERY_UP,
    BLOCK_KV_DOWN,
    BLOCK_KV_LATENT_NORM,
    BLOCK_KV_UP,

    BLOCK_ROUTER,
    BLOCK_ROUTER_SELECTION_BIAS,
    BLOCK_EXPERT_GATE_UP, /* the stacks of the routed experts */
    BLOCK_EXPERT_DOWN,
    BLOCK_SHARED_GATE, /* the expert that takes every token */
    BLOCK_SHARED_UP,
    BLOCK_SHARED_DOWN,
    BLOCK_SHARED_SCALE, /* [1, hidden], with shared_gate */

    BLOCK_ATTENTION_POST_NORM, /* with post_norms */
    BLOCK_FEED_FORWARD_POST_NORM,

    BLOCK_EXPERTS_NORM, /* these five where the experts run beside the MLP */
    BLOCK_EXPERTS_POST_NORM,
    BLOCK_MLP_POST_NORM,
    BLOCK_ROUTER_NORM,
    BLOCK_EXPERT_SCALES,

    BLOCK_INPUT_GATE, /* the branch that takes a layer's own inputs */
    BLOCK_INPUT_PROJECTION,
    BLOCK_INPUT_POST_NORM,
    BLOCK_SCALAR,

    BLOCK_TENSOR_COUNT,
} BlockTensor;

_Static_assert(BLOCK_TENSOR_COUNT <= 64, "LoraConfig has a bit for each");

typedef enum {
    KEY_SIZE,       /* a whole number from 1; required where the family's default is 0 */
    KEY_DERIVED,    /* the same, but null, like a default of 0, derives it or leaves it out */
    KEY_COUNT,      /* a whole number from 0 */
    KEY_NUMBER,     /* from 0 */
    KEY_RATE,       /* from 0 to below 1 */
    KEY_FACTOR,     /* above 0 */
    KEY_LIMIT,      /* the same, or null for none, which is 0 */
    KEY_SWITCH,     /* true or false */
    KEY_FLAG,       /* the same, but null is false */
    KEY_LAYERS,     /* a list of layers, for a bit each */
    KEY_ACTIVATION, /* sets a FeedForwardKind: SwiGLU, or a GELU if the family has no gate */
    KEY_GATE,       /* sets any FeedForwardKind that has a gate */
} KeyType;

typedef enum {
    WRITE_ALWAYS,
    WRITE_UNLESS_ZERO,
    WRITE_NEVER, /* a second name for a field, which wins over the first */
} KeyWriting;

/* A key that sets two fields is listed twice. */
typedef struct {
    const char *name;
    KeyType type;
    KeyWriting writing;
    size_t offset; /* in ModelConfig */
    int64_t max;   /* of a size */
} FamilyKey;

/* A key that changes what transformers computes, with the one value that is supported, as JSON. */
typedef struct {
    const char *name, *supported;
} FixedKey;

/* How a file holds Q, K and V, and their biases. */
typedef enum {
    QKV_APART,
    QKV_FUSED,         /* all of Q, all of K, all of V */
    QKV_FUSED_BY_HEAD, /* [head][q, k, v][head size] */
} QkvStorage;

/* How the names of an encoder's pooler begin in files that have no prefix. */
#define BARE_POOLER "pooler."

/* An encoder's further modules. The first two, and the pooler, follow the prefix. */
typedef struct {
    const char *types, *embedding_norm;
    const char *transform, *transform_norm;
    const char *head_bias;              /* the module that has it; the head's own is tied to it */
    const char *pooler, *next_sentence; /* NULL in a family that has no such head */
    const char *with_next_sentence;     /* the architecture that has them */
} EncoderNames;

/* Modules as transformers' memory has them, to which ".weight" or ".bias" is added, or parameters
 * that are bare. All but the head's follow the prefix. */
typedef struct {
    const char *prefix; /* which a file may leave out */
    const char *embedding, *positions, *final_norm, *head;
    const char *layer_table, *layer_projection, *layer_norm; /* that give the layers' own inputs */
    const char *blocks;                                      /* before a block's number */
    const char *block[BLOCK_TENSOR_COUNT];                   /* by role */
    const char *buffers[4]; /* ends of the names in a file that are not weights */
    const char *carried[3]; /* starts of those that are not trained, and that an export keeps */
    QkvStorage qkv;
    bool fused_gate; /* one matrix has all of the gate, and then all of up */
    bool transposed; /* a block's matrices are [in, out] */
    StackFiles stacks;
    Renaming renamed;
    bool linear_router; /* the router is an nn.Linear, like any other matrix */
    EncoderNames encoder;
} FamilyNames;

/* What pad_token_id means for the embedding. */
typedef struct {
    bool trains;      /* its row trains like any other, unlike in transformers */
    bool has_default; /* a missing key means `id`, and not null */
    int64_t id;
} FamilyPadding;

struct Family {
    const char *name, *architecture;
    const FamilyKey *keys; /* like `fixed`, it ends with a NULL name */
    const FixedKey *fixed;
    const FamilyNames *names;
    FamilyRope rope;
    FamilyLayers layers;
    FamilyPadding padding;
    bool switched_experts;    /* it has none unless they are beside the MLP */
    bool heads_divide_hidden; /* transformers insists on it, whatever the head size */
    /* The two matmuls that end a block's branches start √(2 · layers) times smaller. */
    bool scales_residual;
    ModelConfig defaults;
};

/* From the list in models/families/registry.c: the family that a config.json's model_type names. */
Status family_of(const json_t *json, const Family **family);
