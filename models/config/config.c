#include "models/config/config.h"

#include <string.h>

#include "base/numbers.h"
#include "kernels/operations/operations.h"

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

static KvSpec kv_of(const ModelConfig *config, int layer) {
    int type = config->layer_types[layer], next = layer + 1;
    while (config->kv_borrowers && next < config->layers && config->layer_types[next] != type)
        next++;
    bool borrows = model_borrows_kv(config, layer), is_last = next == config->layers;
    return (KvSpec){.origin = borrows                                          ? KV_BORROWED
                              : config->values_from_keys && type == LAYER_FULL ? KV_VALUES_FROM_KEYS
                                                                               : KV_PROJECTED,
                    .value_norm = config->value_norm && !borrows,
                    .lends = !borrows && !is_last && model_borrows_kv(config, next),
                    .borrows_last = borrows && is_last,
                    .loan = type == LAYER_SLIDING};
}

static double scale_of(const ModelConfig *config) {
    double magnitude = yarn_magnitude(config->rope.factor, config->rope.mscale_all_dim);
    if (config->rope.mscale_all_dim > 0)
        return attention_scale(config->head_size) * magnitude * magnitude;
    return config->score_size ? attention_scale(config->score_size) : config->score_factor;
}

static AttentionSpec attention_of(const ModelConfig *config, int layer) {
    bool own_heads = config->layer_types[layer] == LAYER_FULL && config->full_head_size;
    bool own_rope = config->layer_types[layer] == LAYER_SLIDING && config->sliding_rotary_size;
    int64_t rotary_size = own_rope ? config->sliding_rotary_size : config->rotary_size;
    return (AttentionSpec){.heads = config->heads,
                           .kv_heads = own_heads ? config->full_kv_heads : config->kv_heads,
                           .head_size = own_heads ? config->full_head_size : config->head_size,
                           .kv = kv_of(config, layer),
                           .window = model_window(config, layer),
                           .bidirectional = model_is_encoder(config),
                           .scale = scale_of(config),
                           .value_size = config->latent.value_size,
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
    bool is_wide = config->wide_borrowers && model_borrows_kv(config, layer);
    bool linear = config->layer_types[layer] == LAYER_LINEAR;
    return (LayerSpec){.mixer = linear                   ? MIXER_DELTA
                                : config->latent.kv_rank ? MIXER_LATENT
                                                         : MIXER_ATTENTION,
                       .attention = attention_of(config, layer),
                       .delta = config->delta,
                       .latent = config->latent,
                       .feed_forward = {.kind = config->feed_forward_kind,
                                        .width = (is_wide ? 2 : 1) * config->feed_forward,
                                        .bias = config->feed_forward_bias},
                       .experts =
                           model_has_experts(config, layer) ? config->experts : (ExpertSpec){0},
                       .parallel_residual = config->parallel_residual,
                       .residual_dropout = config->residual_dropout,
                       .no_pre_norms = config->no_pre_norms,
                       .post_norms = config->post_norms,
                       .normed_residual = model_is_encoder(config),
                       .branch_factor = config->branch_factor,
                       .input_size = config->layer_input_size,
                       .scalar = config->layer_scalars};
}

static bool same_experts(const ModelConfig *a, const ModelConfig *b) {
    bool same = a->experts.count == b->experts.count && a->experts.width == b->experts.width &&
                a->experts.shared_width == b->experts.shared_width;
    for (int layer = 0; layer < a->layers; layer++)
        same &= model_has_experts(a, layer) == model_has_experts(b, layer);
    return same;
}

static bool same_layers(const ModelConfig *a, const ModelConfig *b) {
    bool same = memcmp(&a->delta, &b->delta, sizeof a->delta) == 0 &&
                a->layer_input_size == b->layer_input_size &&
                (!a->layer_input_size || a->layer_input_vocabulary == b->layer_input_vocabulary);
    for (int layer = 0; same && layer < a->layers; layer++) {
        LayerSpec one = model_layer(a, layer), other = model_layer(b, layer);
        same = one.mixer == other.mixer && one.attention.head_size == other.attention.head_size &&
               one.attention.kv_heads == other.attention.kv_heads &&
               one.attention.kv.origin == other.attention.kv.origin &&
               one.feed_forward.width == other.feed_forward.width;
    }
    return same;
}

static bool same_latents(const LatentSpec *a, const LatentSpec *b) {
    return a->query_rank == b->query_rank && a->kv_rank == b->kv_rank &&
           a->rotary_size == b->rotary_size && a->value_size == b->value_size;
}

bool model_config_same_shape(const ModelConfig *a, const ModelConfig *b) {
    return a->family == b->family && a->vocabulary == b->vocabulary && a->hidden == b->hidden &&
           a->feed_forward == b->feed_forward && a->layers == b->layers && a->heads == b->heads &&
           a->kv_heads == b->kv_heads && a->head_size == b->head_size && a->tied == b->tied &&
           a->qkv_bias == b->qkv_bias && a->output_bias == b->output_bias &&
           a->feed_forward_bias == b->feed_forward_bias && same_experts(a, b) &&
           same_latents(&a->latent, &b->latent) && same_layers(a, b) &&
           a->encoder.token_types == b->encoder.token_types &&
           a->encoder.next_sentence == b->encoder.next_sentence &&
           (!a->learned_positions || a->max_positions == b->max_positions);
}

Status model_check_length(const ModelConfig *config, int64_t seq_len) {
    if (config->learned_positions && seq_len > model_max_length(config))
        return fail(ERROR_INPUT, "--seq-len %lld is beyond the model's %lld learned positions",
                    (long long)seq_len, (long long)model_max_length(config));
    return OK;
}

/* The mesh has one size of group for the ranks that share a GQA head, so where two counts of them
 * differ, one must need none: its ranks each have their own heads, or all have the only one. */
static bool needs_group(int64_t kv_heads, int ranks) {
    return kv_heads > 1 && kv_heads < ranks;
}

static bool splits_kv(int64_t kv_heads, int ranks) {
    return kv_heads % ranks == 0 || ranks % kv_heads == 0;
}

bool model_splits_over(const ModelConfig *config, int ranks) {
    int64_t usual = config->kv_heads, full = config->full_kv_heads ? config->full_kv_heads : usual;
    bool every_rank_is_wide =
        (model_expert_layers(config) == config->layers && !config->experts.beside_mlp) ||
        (ranks - 1) * divide_up(config->feed_forward, ranks) < config->feed_forward;
    if (model_has_delta_layers(config) && config->delta.key_heads % ranks != 0)
        return false;
    return config->heads % ranks == 0 && every_rank_is_wide && splits_kv(usual, ranks) &&
           splits_kv(full, ranks) &&
           (usual == full || !needs_group(usual, ranks) || !needs_group(full, ranks));
}

int model_kv_replicas(const ModelConfig *config, int ranks) {
    bool full = needs_group(config->full_kv_heads, ranks);
    return (int)max64(1, ranks / (full ? config->full_kv_heads : config->kv_heads));
}
