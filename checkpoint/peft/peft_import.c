#include "checkpoint/peft/peft_import.h"

#include "base/memory.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/peft/peft_config.h"
#include "checkpoint/peft/peft_names.h"
#include "checkpoint/peft/peft_stacks.h"
#include "checkpoint/peft/peft_wrapping.h"
#include "models/units/decoder.h"

/* Where a module's own tensors may be in the file, and where PEFT repeats some of them. */
static const char *const own_places[] = {"", PEFT_UNDER_LORA, PEFT_UNDER_TOKENS};
static const char *const repeats[] = {"modules_to_save.", "original_module."};

/* The folder's two files. */
typedef struct {
    json_t *config, *entries;
} Listing;

bool peft_is_folder(const char *folder) {
    return path_exists(path_join(folder, ADAPTER_CONFIG_NAME).text) &&
           !path_exists(path_join(folder, "config.json").text);
}

Status peft_base_name(const char *folder, Path *name) {
    json_t *config;
    TRY(json_read(path_join(folder, ADAPTER_CONFIG_NAME).text, &config));
    const char *given = json_string_value(json_object_get(config, "base_model_name_or_path"));
    *name = path_format("%s", given ? given : "");
    json_decref(config);
    return name->text[0] ? OK : fail(ERROR_INPUT, ADAPTER_CONFIG_NAME " names none");
}

/* The entry of one of a module's tensors. The head has two names, and so has a module that
 * transformers 5 renamed. */
static const json_t *entry_of(const Listing *listing, const TensorTable *table, const char *module,
                              const char *under, const char *leaf) {
    Path name = path_format(PEFT_PREFIX "%s.%s%s", module, under, leaf);
    const json_t *entry = json_object_get(listing->entries, name.text);
    if (!entry)
        entry = json_object_get(listing->entries, hf_name_in_files(table, name.text).text);
    if (entry || strcmp(module, hf_head_module(table)) != 0)
        return entry;
    return json_object_get(
        listing->entries, path_format(PEFT_PREFIX "%s.%s%s", table->head_module, under, leaf).text);
}

static bool is_saved_whole(const Listing *listing, const TensorTable *table, const char *module) {
    return peft_config_lists(listing->config, "modules_to_save", module) ||
           (strcmp(module, hf_head_module(table)) == 0 &&
            peft_config_lists(listing->config, "modules_to_save", table->head_module));
}

/* Whether each expert of a stack has pairs of its own, as under transformers 4. */
static bool is_apart(const Listing *listing, const TensorTable *table, const Tensor *stack) {
    for (int slice = 0; slice < hf_slices(stack); slice++)
        if (entry_of(listing, table, peft_slice_module(stack, slice).text, "", "lora_A.weight"))
            return true;
    return false;
}

static Status read_stack_target(const Listing *listing, const TensorTable *plain,
                                const Tensor *stack, LoraConfig *lora) {
    bool apart = is_apart(listing, plain, stack);
    if (apart || peft_config_lists(listing->config, "target_parameters", stack->name))
        adapter_add_target(lora, stack);
    if (!apart || !stack->in_hf.gated)
        return OK;
    adapter_double_gate_up(lora);
    return lora->rslora ? fail(ERROR_INPUT,
                               "use_rslora is not supported with a pair for each expert's gate and "
                               "up, because PEFT scales those otherwise under transformers 5; "
                               "merge the adapter under transformers 4")
                        : OK;
}

static Status read_target(const Listing *listing, const TensorTable *plain, const Tensor *tensor,
                          LoraConfig *lora) {
    const json_t *config = listing->config;
    Path module = peft_module(plain, tensor);
    bool as_parameter = peft_config_lists(config, "target_parameters", hf_name(tensor).text);
    if (as_parameter && !adapter_target_is_parameter(tensor))
        return fail(ERROR_INPUT,
                    "target_parameters is not supported for %s, but only for routed experts and "
                    "routers; name its module in target_modules",
                    hf_name(tensor).text);
    if (!as_parameter && !entry_of(listing, plain, module.text, "", "lora_A.weight"))
        return OK;
    if (!as_parameter && json_is_array(json_object_get(config, "target_modules")) &&
        !peft_config_lists(config, "target_modules", module.text) &&
        !peft_config_lists(config, "target_modules", hf_name_in_files(plain, module.text).text))
        return fail(ERROR_INPUT, "it has weights for %s, which target_modules leaves out",
                    module.text);
    adapter_add_target(lora, tensor);
    return OK;
}

static Status read_targets(const Listing *listing, const TensorTable *plain, LoraConfig *lora) {
    for (const Tensor *tensor = plain->tensors; tensor < plain->tensors + plain->count; tensor++)
        if (adapter_can_target(plain, tensor))
            TRY((tensor->stack ? read_stack_target : read_target)(listing, plain, tensor, lora));
    return error_context(peft_config_read_patterns(listing->config, plain, lora),
                         ADAPTER_CONFIG_NAME);
}

static Status read_token_ids(const json_t *ids, ModelConfig *config) {
    if (json_array_size(ids) == 0)
        return fail(ERROR_INPUT, "it must be a list of ids");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
        if (value < 0 || value >= MODEL_MAX_VOCABULARY)
            return fail(ERROR_INPUT, "it must be a list of ids");
        TRY(adapter_add_token(&config->lora, value));
        config->vocabulary = max64(config->vocabulary, value + 1);
    }
    return OK;
}

/* `modules` are the embedding and the head. A module that is saved whole parts a tied pair. */
static Status read_vocabulary(const Listing *listing, const TensorTable *plain,
                              const char *const modules[2], ModelConfig *config) {
    const json_t *ids[2];
    for (int i = 0; i < 2; i++) {
        if (entry_of(listing, plain, modules[i], "", "lora_A.weight") ||
            entry_of(listing, plain, modules[i], "", "lora_embedding_A"))
            return fail(ERROR_INPUT, "it has LoRA on %s, which is supported only in the blocks",
                        modules[i]);
        if (is_saved_whole(listing, plain, modules[i]) &&
            !json_is_true(json_object_get(listing->config, "ensure_weight_tying")))
            config->tied = false;
        for (int place = 0; place < COUNT_OF(own_places); place++) {
            const json_t *entry = entry_of(listing, plain, modules[i], own_places[place], "weight");
            json_int_t rows =
                json_integer_value(json_array_get(json_object_get(entry, "shape"), 0));
            if (rows > 0 && rows <= MODEL_MAX_VOCABULARY)
                config->vocabulary = rows;
        }
        ids[i] = peft_config_tokens(listing->config, modules[i], i == 0);
    }
    config->lora.embedding_rows = ids[0] != NULL;
    config->lora.head_rows = ids[1] && !config->tied;
    if (ids[1] && (ids[0] ? !json_equal(ids[0], ids[1]) : config->tied))
        return fail(ERROR_INPUT, "trainable_token_indices has other ids for the head than for the "
                                 "embedding, which is not supported");
    if (!ids[0] && !ids[1])
        return OK;
    return error_context(read_token_ids(ids[0] ? ids[0] : ids[1], config),
                         "trainable_token_indices");
}

/* PEFT's copy of any module around an encoder's head parts that from the embedding too. */
static Status check_encoder_tied(const Listing *listing, const TensorTable *plain,
                                 const ModelConfig *config) {
    bool tied = config->tied;
    Path around = path_format("%s", plain->head_module);
    for (char *dot; (dot = strrchr(around.text, '.'));) {
        *dot = '\0';
        tied &= !peft_config_lists(listing->config, "modules_to_save", around.text);
    }
    return tied ? OK
                : fail(ERROR_INPUT,
                       "its modules_to_save parts %s from the embedding, and an encoder's head "
                       "must stay tied",
                       plain->head_module);
}

static Status configure(Listing *listing, const ModelConfig *base, ModelConfig *config) {
    Status status;
    TensorTable plain;
    model_tensors(base, &plain);
    peft_unwrap(&plain, listing->config, &listing->entries);
    Path embedding = tensor_module(&plain.tensors[EMBEDDING_TENSOR]);
    *config = *base;
    TRY_OR_DONE(
        error_context(peft_config_read(listing->config, &config->lora), ADAPTER_CONFIG_NAME));
    TRY_OR_DONE(read_targets(listing, &plain, &config->lora));
    TRY_OR_DONE(read_vocabulary(listing, &plain,
                                (const char *[]){embedding.text, hf_head_module(&plain)}, config));
    if (model_is_encoder(config))
        TRY_OR_DONE(check_encoder_tied(listing, &plain, config));
    if (config->vocabulary > base->vocabulary)
        config->grown_from = base->vocabulary;
    if (adapter_target_count(&config->lora) == 0)
        status = fail(ERROR_INPUT, "it has LoRA on no module of this model");
done:
    tensor_table_free(&plain);
    return status;
}

/* `rest` is what follows the module in the name of the tensor at `index`. */
static void add_names(json_t *names, const char *module, const char *rest, bool is_plain,
                      int index) {
    for (int i = 0; i < (is_plain ? COUNT_OF(own_places) : 1); i++)
        json_object_set_new(names,
                            path_format(PEFT_PREFIX "%s.%s%s", module, own_places[i], rest).text,
                            json_integer(index));
    for (int i = 0; is_plain && i < COUNT_OF(repeats); i++)
        json_object_set_new(names,
                            path_format(PEFT_PREFIX "%s.%s%s", module, repeats[i], rest).text,
                            json_integer(IMPORT_IGNORED));
}

static TensorTable table_in_file(const Listing *listing, const TensorTable *table) {
    TensorTable in_file = *table;
    in_file.tensors = NEW(Tensor, table->count);
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i], *owner = peft_owner(table, tensor);
        in_file.tensors[i] =
            tensor != owner && owner->stack
                ? peft_stack_in_file(table, tensor, is_apart(listing, table, owner))
                : *tensor;
    }
    return in_file;
}

/* The slices of an adapter's tensor that the file has apart. */
static int slices_of(const PeftAdapter *adapter, int index) {
    const Tensor *stored = &adapter->in_file.tensors[index];
    return stored->kind == TENSOR_PLAIN ? 0 : hf_slices(stored);
}

static Path slice_name(const TensorTable *table, const Tensor *tensor, int slice) {
    return path_format(PEFT_PREFIX "%s.lora_%c.weight",
                       peft_slice_module(peft_owner(table, tensor), slice).text,
                       tensor->kind == TENSOR_LORA_A ? 'A' : 'B');
}

static json_t *names_of(const PeftAdapter *adapter) {
    const ModelConfig *config = &adapter->config;
    const TensorTable *table = &adapter->table;
    json_t *names = json_object();
    for (int i = 0; i < table->count; i += table->tensors[i].in_hf.parts) {
        const Tensor *tensor = &table->tensors[i], *owner = peft_owner(table, tensor);
        for (int slice = 0; slice < slices_of(adapter, i); slice++)
            json_object_set_new(names, slice_name(table, tensor, slice).text,
                                json_integer(import_slice_number(table, i, slice)));
        if (slices_of(adapter, i) > 0)
            continue;
        Path leaf = peft_leaf(&config->lora, table, tensor);
        const char *rest = leaf.text;
        leaf.text[strcspn(rest, "[")] = '\0';
        add_names(names, tensor_module(owner).text, rest, tensor == owner, i);
        add_names(names, peft_module(table, tensor).text, rest, tensor == owner, i);
    }
    const char *heads[] = {hf_head_module(table), table->head_module};
    for (int i = 0; config->tied && i < COUNT_OF(heads); i++) {
        add_names(names, heads[i], "weight", true, IMPORT_TIED_COPY);
        add_names(names, heads[i], PEFT_TOKEN_ROWS, false, IMPORT_IGNORED);
    }
    if (table->head_bias != NO_TENSOR)
        add_names(names, table->head_module, "bias", true, IMPORT_BIAS_COPY);
    return names;
}

/* PEFT trains the whole tensors that it saves, but for an embedding or a head that was only
 * resized. */
static Status mark_tensors(const Listing *listing, PeftAdapter *adapter) {
    const TensorTable *table = &adapter->table;
    for (int i = 0; i < table->count; i++) {
        Tensor *tensor = &table->tensors[i];
        bool found = adapter->import.tensors[i].found;
        if (!found && tensor->kind != TENSOR_PLAIN)
            return fail(ERROR_INPUT, "it lacks %s",
                        peft_name(&adapter->config.lora, table, tensor, "").text);
        for (int slice = 0; slice < slices_of(adapter, i); slice++)
            if (!adapter->import.tensors[i].slices[slice].found)
                return fail(ERROR_INPUT,
                            "it lacks %s; LoRA must be on all of a layer's experts, and on gate "
                            "and up together",
                            hf_name_in_files(table, slice_name(table, tensor, slice).text).text);
        tensor->storage = found ? STORAGE_OWN : STORAGE_BASE;
        bool saved = is_saved_whole(listing, table, peft_module(table, tensor).text) ||
                     (i == table->head && is_saved_whole(listing, table, hf_head_module(table)));
        tensor->with_adapter = found && tensor->kind == TENSOR_PLAIN &&
                               (saved || (i != EMBEDDING_TENSOR && i != table->head));
    }
    return OK;
}

static Status list_folder(const char *folder, const char *weights, Listing *listing) {
    if (!path_exists(weights)) {
        if (path_exists(path_join(folder, "adapter_model.bin").text))
            TRY(foreign_check_file("adapter_model.bin"));
        return fail(ERROR_INPUT, "it has no " ADAPTER_WEIGHTS_NAME);
    }
    TRY(json_read(path_join(folder, ADAPTER_CONFIG_NAME).text, &listing->config));
    File file;
    TRY(file_open(weights, &file));
    Status status = safetensors_read_header(&file, &listing->entries, &(int64_t){0});
    file_close(&file);
    return error_context(status, ADAPTER_WEIGHTS_NAME);
}

Status peft_open(const char *folder, const ModelConfig *base, PeftAdapter *adapter) {
    Status status;
    Listing listing = {0};
    json_t *names = NULL;
    Path weights = path_join(folder, ADAPTER_WEIGHTS_NAME);
    *adapter = (PeftAdapter){.folder = path_format("%s", folder)};
    TRY_OR_DONE(list_folder(folder, weights.text, &listing));
    TRY_OR_DONE(configure(&listing, base, &adapter->config));
    model_tensors(&adapter->config, &adapter->table);
    adapter->in_file = table_in_file(&listing, &adapter->table);
    names = names_of(adapter);
    TRY_OR_DONE(import_open_some(weights.text, names, &adapter->config, &adapter->in_file,
                                 &adapter->import));
    TRY_OR_DONE(peft_check_towers(&adapter->import.carried));
    status = mark_tensors(&listing, adapter);
done:
    json_decref(names);
    json_decref(listing.config);
    json_decref(listing.entries);
    return error_context(status, "the adapter %s", folder);
}

void peft_close(PeftAdapter *adapter) {
    import_close(&adapter->import);
    tensor_table_free(&adapter->table);
    tensor_table_free(&adapter->in_file);
    *adapter = (PeftAdapter){0};
}

Status peft_read(const PeftAdapter *adapter, int index, const Region *region, float *values) {
    const Tensor *tensor = &adapter->table.tensors[index];
    return tensor->kind == TENSOR_LORA_B && tensor->stack
               ? peft_stack_read_b(&adapter->import, &adapter->table, index, region, values)
               : import_read(&adapter->import, index, region, values);
}
