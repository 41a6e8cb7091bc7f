#include "checkpoint/sharded/manifest_model.h"

#include "checkpoint/sharded/manifest.h"
#include "models/adapter.h"
#include "models/config/config_json.h"
#include "models/units/decoder.h"

#define GROWN_KEY "grown_from"

static const char *const stack_keys[] = {"experts_down", "experts_gate_up"};

static json_t *describe_adapter(const LoraConfig *lora, const TensorTable *table) {
    json_t *targets = json_array(), *whole = json_array(), *tokens = json_array();
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (tensor->kind == TENSOR_LORA_A)
            json_array_append_new(targets, json_string(table->tensors[tensor->adapts].name));
        if (tensor->with_adapter)
            json_array_append_new(whole, json_string(tensor->name));
    }
    for (int i = 0; i < lora->token_ranges; i++)
        json_array_append_new(tokens, json_pack("{s:i, s:i}", "first", lora->tokens[i].first,
                                                "count", lora->tokens[i].count));
    json_t *adapter =
        json_pack("{s:I, s:f, s:f, s:b, s:o, s:o, s:o, s:b, s:b}", "rank", (json_int_t)lora->rank,
                  "alpha", lora->alpha, "dropout", lora->dropout, "rslora", lora->rslora, "targets",
                  targets, "whole", whole, "tokens", tokens, "embedding_rows", lora->embedding_rows,
                  "head_rows", lora->head_rows);
    for (int i = 0; i < COUNT_OF(stack_keys); i++)
        if (lora->stacks[i].rank)
            json_object_set_new(adapter, stack_keys[i],
                                json_pack("{s:I, s:f}", "rank", (json_int_t)lora->stacks[i].rank,
                                          "alpha", lora->stacks[i].alpha));
    return adapter;
}

void manifest_model_describe(const ModelConfig *config, const TensorTable *table,
                             json_t *description) {
    if (config->grown_from)
        json_object_set_new(description, GROWN_KEY, json_integer(config->grown_from));
    if (config->lora.rank)
        json_object_set_new(description, ADAPTER_KEY, describe_adapter(&config->lora, table));
}

/* Moves `index` on to the tensor that a JSON string names. */
static Status find_named(const TensorTable *table, const json_t *name, int *index) {
    *index = json_is_string(name) ? tensor_table_find(table, json_string_value(name), *index)
                                  : NO_TENSOR;
    return *index == NO_TENSOR ? fail(ERROR_INPUT, "it names a tensor that the model lacks") : OK;
}

static Status read_tokens(const json_t *adapter, ModelConfig *config) {
    LoraConfig *lora = &config->lora;
    const json_t *ranges = json_object_get(adapter, "tokens");
    TRY(json_optional_boolean(adapter, "embedding_rows", &lora->embedding_rows));
    TRY(json_optional_boolean(adapter, "head_rows", &lora->head_rows));
    for (size_t i = 0; i < json_array_size(ranges); i++) {
        int64_t first, count;
        const json_t *range = json_array_get(ranges, i);
        TRY(json_need_integer(range, "first", 0, config->vocabulary - 1, &first));
        TRY(json_need_integer(range, "count", 1, config->vocabulary - first, &count));
        for (int64_t id = first; id < first + count; id++)
            TRY(adapter_add_token(lora, id));
    }
    bool has_rows = lora->embedding_rows || lora->head_rows;
    return has_rows && lora->token_ranges == 0 ? fail(ERROR_INPUT, "it has rows for no token") : OK;
}

/* `plain` is the table without the adapter. */
static Status read_adapter(const json_t *adapter, const TensorTable *plain, ModelConfig *config) {
    LoraConfig *lora = &config->lora;
    TRY(json_need_integer(adapter, "rank", 1, LORA_MAX_RANK, &lora->rank));
    TRY(json_optional_number(adapter, "alpha", 0, LORA_MAX_ALPHA, &lora->alpha));
    TRY(json_optional_number(adapter, "dropout", 0, LORA_MAX_DROPOUT, &lora->dropout));
    TRY(json_optional_boolean(adapter, "rslora", &lora->rslora));
    for (int i = 0; i < COUNT_OF(stack_keys); i++) {
        const json_t *size = json_present(adapter, stack_keys[i]);
        if (!size)
            continue;
        TRY(json_need_integer(size, "rank", 1, 2 * LORA_MAX_RANK, &lora->stacks[i].rank));
        TRY(json_optional_number(size, "alpha", 0, 2 * LORA_MAX_ALPHA, &lora->stacks[i].alpha));
    }
    const json_t *targets = json_object_get(adapter, "targets");
    for (int i = 0, index = 0; i < (int)json_array_size(targets); i++) {
        TRY(find_named(plain, json_array_get(targets, (size_t)i), &index));
        if (!adapter_can_target(plain, &plain->tensors[index]))
            return fail(ERROR_INPUT, "%s cannot have LoRA", plain->tensors[index].name);
        adapter_add_target(lora, &plain->tensors[index]);
    }
    return read_tokens(adapter, config);
}

static Status add_adapter(const json_t *adapter, ModelConfig *config, TensorTable *table) {
    TRY(read_adapter(adapter, table, config));
    tensor_table_free(table);
    model_tensors(config, table);
    const json_t *whole = json_object_get(adapter, "whole");
    for (int i = 0, index = 0; i < (int)json_array_size(whole); i++) {
        TRY(find_named(table, json_array_get(whole, (size_t)i), &index));
        table->tensors[index].with_adapter = true;
    }
    return OK;
}

/* An entry that is not valid leaves its tensor to the checkpoint, which is then found to lack it.
 */
static void mark_storage(const json_t *manifest, TensorTable *table) {
    const json_t *listed = json_object_get(manifest, "tensors");
    for (int i = 0; i < (int)json_array_size(listed); i++) {
        const json_t *entry = json_array_get(listed, (size_t)i);
        int index = i % table->count;
        if (find_named(table, json_object_get(entry, "name"), &index) != OK)
            continue;
        Tensor *tensor = &table->tensors[index];
        Storage storage = manifest_storage(entry);
        if (storage == STORAGE_NF4 ? is_block_matrix(table, tensor) && tensor_fits_nf4(tensor)
                                   : tensor->kind == TENSOR_PLAIN)
            tensor->storage = storage;
    }
}

Status manifest_model_read(const json_t *manifest, ModelConfig *config, TensorTable *table) {
    TRY(model_config_from_json(json_object_get(manifest, "model"), config));
    TRY(json_optional_integer(manifest, GROWN_KEY, 1, config->vocabulary, &config->grown_from));
    model_tensors(config, table);
    const json_t *adapter = json_present(manifest, ADAPTER_KEY);
    if (adapter)
        TRY(error_context(add_adapter(adapter, config, table), ADAPTER_KEY));
    if (json_present(manifest, BASE_KEY))
        mark_storage(manifest, table);
    return OK;
}
