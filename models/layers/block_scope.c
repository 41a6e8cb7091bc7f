#include "models/layers/block_scope.h"

#include "models/layers/linear_fp8.h"
#include "models/layers/lora.h"

BlockScope block_scope(const Declaration *at, int layer) {
    const FamilyNames *names = at->config->family->names;
    BlockScope scope = {.at = at, .layer = layer};
    snprintf(scope.prefix, sizeof scope.prefix, "%s%s.%d.", names->prefix, names->blocks, layer);
    return scope;
}

int scope_declare(const BlockScope *scope, BlockTensor role, Tensor tensor) {
    const FamilyNames *names = scope->at->config->family->names;
    tensor.role = (int)role;
    tensor.is_router = role == BLOCK_ROUTER && !names->linear_router;
    tensor.routes = role == BLOCK_ROUTER || role == BLOCK_SHARED_SCALE;
    return declare_tensor(scope->at, scope->prefix, names->block[role], tensor);
}

Linear scope_linear(const BlockScope *scope, const int *weights, const int *biases, int count) {
    const Declaration *at = scope->at;
    Linear linear = linear_of(at, weights, biases, count);
    bool targets[MAX_LINEAR_PARTS];
    for (int i = 0; i < count; i++)
        targets[i] = lora_adapts(&at->config->lora, &at->table->tensors[weights[i]]);
    lora_declare(at, targets, &linear);
    fp8_declare(at, &linear);
    return linear;
}

Linear scope_whole_linear(const BlockScope *scope, BlockTensor role, int64_t out, int64_t in) {
    int weight = scope_declare(scope, role, (Tensor){.rows = out, .columns = in});
    return scope_linear(scope, &weight, NULL, 1);
}

Norm scope_norm(const BlockScope *scope, BlockTensor role) {
    const ModelConfig *config = scope->at->config;
    Tensor weight = norm_weight(config, config->hidden);
    weight.in_hf.bare = role == BLOCK_ROUTER_NORM;
    return (Norm){.weight = scope_declare(scope, role, weight),
                  .bias = NO_TENSOR,
                  .epsilon = (float)config->norm_epsilon};
}
