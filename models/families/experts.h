/* What the families with experts share. */
#pragma once

#include "models/families/llama.h"

// clang-format off
/* Where a family has both names, the one that wins in transformers comes second. */
#define EXPERT_COUNT_KEY(name) SIZE(name, experts.count, ROUTE_MAX_EXPERTS)
#define EXPERT_COUNT_ALIAS(name) ALIAS(name, experts.count, ROUTE_MAX_EXPERTS)
#define ROUTER_KEYS \
    SIZE("num_experts_per_tok", experts.chosen, ROUTE_MAX_EXPERTS), \
    VALUE("router_aux_loss_coef", KEY_NUMBER, experts.balance_coefficient)
#define RESCALE_KEY VALUE("norm_topk_prob", KEY_SWITCH, experts.route.rescale)
#define EXPERT_WIDTH_KEY SIZE("moe_intermediate_size", experts.width, MODEL_MAX_WIDTH)
#define SHARED_WIDTH_KEY \
    SIZE("shared_expert_intermediate_size", experts.shared_width, MODEL_MAX_WIDTH)
#define SPARSE_LAYER_KEYS \
    SIZE("decoder_sparse_step", sparse_step, MODEL_MAX_LAYERS), \
    VALUE("mlp_only_layers", KEY_LAYERS, dense_layers)

#define EXPERT_DEFAULTS(all, each) .count = (all), .chosen = (each), .route.scale = 1

#define EXPERT_NAMES(router) \
    [BLOCK_ROUTER] = (router), \
    [BLOCK_EXPERT_GATE_UP] = "mlp.experts.gate_up_proj", \
    [BLOCK_EXPERT_DOWN] = "mlp.experts.down_proj"
#define SHARED_EXPERT_NAMES(module) \
    [BLOCK_SHARED_GATE] = (module ".gate_proj"), \
    [BLOCK_SHARED_UP] = (module ".up_proj"), \
    [BLOCK_SHARED_DOWN] = (module ".down_proj"), \
    [BLOCK_SHARED_SCALE] = (module "_gate")
// clang-format on

/* Llama's, with Qwen's for the experts. */
extern const FamilyNames qwen_moe_names;
