#include "models/adapter.h"

ModelConfig model_without_adapter(const ModelConfig *config) {
    ModelConfig plain = *config;
    plain.lora = (LoraConfig){0};
    return plain;
}

Path tensor_module(const Tensor *tensor) {
    return path_format("%.*s", tensor_module_length(tensor), tensor->name);
}

bool module_is_named(const char *module, const char *name) {
    size_t whole = strlen(module), end = strlen(name);
    return end <= whole && strcmp(module + whole - end, name) == 0 &&
           (end == whole || module[whole - end - 1] == '.');
}

bool adapter_can_target(const TensorTable *table, const Tensor *tensor) {
    return is_block_matrix(table, tensor) && tensor->in_hf.part == 0;
}

bool adapter_target_is_parameter(const Tensor *tensor) {
    return tensor->stack || tensor->is_router;
}

const Tensor *adapter_first_parameter(const LoraConfig *lora, const TensorTable *table) {
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (adapter_can_target(table, tensor) && adapter_target_is_parameter(tensor) &&
            lora_adapts(lora, tensor))
            return tensor;
    return NULL;
}

bool adapter_follows_old_modules(const TensorTable *table) {
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (tensor->in_hf.stack)
            return tensor->in_hf.stack->form == STACKS_APART;
    return false;
}

void adapter_add_target(LoraConfig *lora, const Tensor *tensor) {
    lora->targets[tensor->unit] |= (uint64_t)1 << tensor->role;
}

void adapter_double_gate_up(LoraConfig *lora) {
    lora->stacks[true] = (LoraSize){2 * lora->rank, 2 * lora->alpha};
}

int adapter_target_count(const LoraConfig *lora) {
    int count = 0;
    for (int unit = 0; unit <= LORA_MAX_LAYERS; unit++)
        count += __builtin_popcountll(lora->targets[unit]);
    return count;
}

Status adapter_add_token(LoraConfig *lora, int64_t id) {
    TokenRange *last = lora->token_ranges ? &lora->tokens[lora->token_ranges - 1] : NULL;
    if (adapter_token_row(lora, id) >= 0)
        return fail(ERROR_INPUT, "token %lld is there twice", (long long)id);
    if (last && id == last->first + last->count) {
        last->count++;
        return OK;
    }
    if (lora->token_ranges == LORA_MAX_TOKEN_RANGES)
        return fail(ERROR_INPUT, "the tokens that train lie in over %d separate runs of ids",
                    LORA_MAX_TOKEN_RANGES);
    lora->tokens[lora->token_ranges++] = (TokenRange){(int32_t)id, 1};
    return OK;
}

int64_t adapter_token_row(const LoraConfig *lora, int64_t id) {
    int64_t row = 0;
    for (const TokenRange *range = lora->tokens; range < lora->tokens + lora->token_ranges;
         row += range++->count)
        if (id >= range->first && id < range->first + range->count)
            return row + id - range->first;
    return -1;
}

int64_t adapter_row_token(const LoraConfig *lora, int64_t row) {
    const TokenRange *range = lora->tokens;
    while (row >= range->count)
        row -= range++->count;
    return range->first + row;
}
