/* The tensors of a mixture of experts. */
#include "models/layers/experts/experts.h"

static int declare_stack(const BlockScope *scope, const ExpertSpec *spec, BlockTensor role,
                         int64_t out, int64_t in) {
    Tensor stack = {
        .rows = spec->count * out, .columns = in, .stack = spec->count, .split = SPLIT_EXPERTS};
    stack.in_hf.gated = role == BLOCK_EXPERT_GATE_UP;
    return scope_declare(scope, role, stack);
}

Experts experts_declare(const BlockScope *scope, const LayerSpec *layer) {
    const ExpertSpec *spec = &layer->experts;
    int64_t hidden = scope->at->config->hidden;
    int router =
        scope_declare(scope, BLOCK_ROUTER, (Tensor){.rows = spec->count, .columns = hidden});
    Experts experts = {.spec = *spec, .router = scope_linear(scope, &router, NULL, 1)};
    experts.gate_up = declare_stack(scope, spec, BLOCK_EXPERT_GATE_UP, 2 * spec->width, hidden);
    experts.down = declare_stack(scope, spec, BLOCK_EXPERT_DOWN, hidden, spec->width);
    return experts;
}
