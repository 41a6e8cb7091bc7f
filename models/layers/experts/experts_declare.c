/* The tensors of a mixture of experts. Tensor parallelism splits none of them. */
#include "models/layers/experts/experts.h"

static Router declare_router(const BlockScope *scope, const ExpertSpec *spec) {
    Router router = {
        .layer = scope->layer,
        .spec = *spec,
        .logits = scope_whole_linear(scope, BLOCK_ROUTER, spec->count, scope->at->config->hidden),
        .bias = NO_TENSOR,
        .selection_bias = NO_TENSOR,
        .scales = NO_TENSOR};
    router.logits.gives_fp32 = true;
    Tensor bias = {.rows = spec->count, .is_bias = true};
    if (spec->bias)
        router.bias = scope_declare(scope, BLOCK_ROUTER, bias);
    bias.in_hf = (HfLayout){.bare = true, .fp32 = true};
    bias.is_buffer = true;
    if (spec->selection_bias)
        router.selection_bias = scope_declare(scope, BLOCK_ROUTER_SELECTION_BIAS, bias);
    if (spec->beside_mlp)
        router.scales = scope_declare(scope, BLOCK_EXPERT_SCALES,
                                      (Tensor){.rows = spec->count, .in_hf.bare = true});
    return router;
}

static ExpertLinear declare_stack(const BlockScope *scope, const ExpertSpec *spec, BlockTensor role,
                                  int64_t out, int64_t in) {
    Tensor stack = {.rows = spec->count * out,
                    .columns = in,
                    .stack = spec->count,
                    .split = SPLIT_EXPERTS,
                    .in_hf.gated = role == BLOCK_EXPERT_GATE_UP};
    int weight = scope_declare(scope, role, stack);
    int bias = spec->bias ? scope_declare(scope, role, bias_of(stack)) : NO_TENSOR;
    return expert_linear_declare(scope->at, weight, bias);
}

static SharedExpert declare_shared(const BlockScope *scope, const LayerSpec *spec) {
    int64_t hidden = scope->at->config->hidden, width = spec->experts.shared_width;
    SharedExpert expert = {.mlp.kind = spec->feed_forward.kind, .gated = spec->experts.shared_gate};
    int gate_up[2];
    for (int i = 0; i < 2; i++)
        gate_up[i] = scope_declare(scope, BLOCK_SHARED_GATE + i,
                                   (Tensor){.rows = width, .columns = hidden, .follows = i > 0});
    expert.mlp.gate_up = scope_linear(scope, gate_up, NULL, 2);
    expert.mlp.down = scope_whole_linear(scope, BLOCK_SHARED_DOWN, hidden, width);
    if (expert.gated)
        expert.gate = scope_whole_linear(scope, BLOCK_SHARED_SCALE, 1, hidden);
    return expert;
}

Experts experts_declare(const BlockScope *scope, const LayerSpec *spec) {
    const ExpertSpec *routed = &spec->experts;
    int64_t hidden = scope->at->config->hidden, width = routed->width;
    Experts experts = {.router = declare_router(scope, routed),
                       .mlp.kind = spec->feed_forward.kind,
                       .has_shared = routed->shared_width > 0};
    experts.mlp.gate_up = declare_stack(scope, routed, BLOCK_EXPERT_GATE_UP, 2 * width, hidden);
    experts.mlp.down = declare_stack(scope, routed, BLOCK_EXPERT_DOWN, hidden, width);
    if (experts.has_shared)
        experts.shared = declare_shared(scope, spec);
    return experts;
}
