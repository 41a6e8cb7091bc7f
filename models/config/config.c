#include "models/config/config.h"

#include <string.h>

#include "base/numbers.h"
#include "kernels/operations.h"

bool model_has_delta_layers(const ModelConfig *config) {
    return memchr(config->layer_types, LAYER_LINEAR, (size_t)config->layers) != NULL;
}

bool model_has_experts(const ModelConfig *config, int layer) {
    return config->experts.count > 0 && layer >= config->first_sparse_layer &&
           (layer + 1) % max64(config->sparse_step, 1) == 0 &&
           !(config->dense_layers[layer / 8] >> (layer % 8) & 1);
}

int model_expert_layers(const ModelConfig *config) {
    int count = 0;
    for (int layer = 0; layer < config->layers; layer++)
        count += model_has_experts(config, layer);
    return count;
}

static AttentionSpec attention_of(const ModelConfig *config, int layer) {
    bool own_rope = config->layer_types[layer] == LAYER_SLIDING && config->sliding_rotary_size;
    int64_t rotary_size = own_rope ? config->sliding_rotary_size : config->rotary_size;
    return (AttentionSpec){.heads = config->heads,
                           .kv_heads = config->kv_heads,
                           .head_size = config->head_size,
                           .window = model_window(config, layer),
                           .scale = config->score_size ? attention_scale(config->score_size)
                                                       : config->score_factor,
                           .soft_cap = config->score_cap,
                           .sinks = config->sinks,
                           .rotary_size = config->unrotated[layer] ? 0 : rotary_size,
                           .sliding_rope = own_rope,
                           .long_after = model_long_after(config),
                           .qk_norm = config->qk_norm,
                           .clip = config->qkv_clip,
                           .gated = config->gated_attention,
                           .qkv_bias = config->qkv_bias,
                           .output_bias = config->output_bias,
                           .dropout = config->attention_dropout};
}

LayerSpec model_layer(const ModelConfig *config, int layer) {
    bool linear = config->layer_types[layer] == LAYER_LINEAR;
    return (LayerSpec){.mixer = linear ? MIXER_DELTA : MIXER_ATTENTION,
                       .attention = attention_of(config, layer),
                       .delta = config->delta,
                       .feed_forward = {.kind = config->feed_forward_kind,
                                        .width = config->feed_forward,
                                        .bias = config->feed_forward_bias},
                       .experts =
                           model_has_experts(config, layer) ? config->experts : (ExpertSpec){0},
                       .parallel_residual = config->parallel_residual,
                       .residual_dropout = config->residual_dropout,
                       .no_pre_norms = config->no_pre_norms,
                       .post_norms = config->post_norms,
                       .branch_factor = config->branch_factor};
}

static bool same_experts(const ModelConfig *a, const ModelConfig *b) {
    bool same = a->experts.count == b->experts.count && a->experts.width == b->experts.width &&
                a->experts.shared_width == b->experts.shared_width;
    for (int layer = 0; layer < a->layers; layer++)
        same &= model_has_experts(a, layer) == model_has_experts(b, layer);
    return same;
}

static bool same_delta_layers(const ModelConfig *a, const ModelConfig *b) {
    bool same = memcmp(&a->delta, &b->delta, sizeof a->delta) == 0;
    for (int layer = 0; layer < a->layers; layer++)
        same &= (a->layer_types[layer] == LAYER_LINEAR) == (b->layer_types[layer] == LAYER_LINEAR);
    return same;
}

bool model_config_same_shape(const ModelConfig *a, const ModelConfig *b) {
    return a->family == b->family && a->vocabulary == b->vocabulary && a->hidden == b->hidden &&
           a->feed_forward == b->feed_forward && a->layers == b->layers && a->heads == b->heads &&
           a->kv_heads == b->kv_heads && a->head_size == b->head_size && a->tied == b->tied &&
           a->qkv_bias == b->qkv_bias && a->output_bias == b->output_bias &&
           a->feed_forward_bias == b->feed_forward_bias && same_experts(a, b) &&
           same_delta_layers(a, b) &&
           (!a->learned_positions || a->max_positions == b->max_positions);
}

Status model_check_length(const ModelConfig *config, int64_t seq_len) {
    if (config->learned_positions && seq_len > config->max_positions)
        return fail(ERROR_INPUT, "--seq-len %lld is beyond the model's %lld learned positions",
                    (long long)seq_len, (long long)config->max_positions);
    return OK;
}

bool model_splits_over(const ModelConfig *config, int ranks) {
    bool every_rank_is_wide =
        model_expert_layers(config) == config->layers ||
        (ranks - 1) * divide_up(config->feed_forward, ranks) < config->feed_forward;
    if (model_has_delta_layers(config) && config->delta.key_heads % ranks != 0)
        return false;
    return config->heads % ranks == 0 && every_rank_is_wide &&
           (config->kv_heads % ranks == 0 || ranks % config->kv_heads == 0);
}

int model_kv_replicas(const ModelConfig *config, int ranks) {
    return (int)max64(1, ranks / config->kv_heads);
}
