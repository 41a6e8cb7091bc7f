#include "checkpoint/peft/peft_export.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/export.h"
#include "checkpoint/hf/export_weights.h"
#include "checkpoint/peft/peft_names.h"
#include "models/config/config_json.h"
#include "models/config/family.h"

/* What a module has, as bits. */
enum { HAS_LORA = 1, HAS_TOKEN_ROWS = 2, HAS_OWN = 4 };

/* The file's tensors. */
typedef struct {
    const ExportedModel *model;
    TensorTable table; /* under PEFT's names */
    int *sources;      /* by those: the index in the model's table */
    json_t *targets, *saved_modules, *token_modules;
    bool has_biases; /* of modules with LoRA */
} Contents;

/* Each module's bits, by its name. */
static json_t *survey_modules(const TensorTable *table) {
    json_t *modules = json_object();
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        Path module = peft_module(table, tensor);
        json_int_t bit = tensor->kind == TENSOR_TOKEN_ROWS ? HAS_TOKEN_ROWS
                         : tensor->kind != TENSOR_PLAIN    ? HAS_LORA
                         : tensor->storage == STORAGE_OWN  ? HAS_OWN
                                                           : 0;
        json_object_set_new(
            modules, module.text,
            json_integer(json_integer_value(json_object_get(modules, module.text)) | bit));
    }
    return modules;
}

static json_int_t bits_of(const json_t *modules, const TensorTable *table, const Tensor *tensor) {
    return json_integer_value(json_object_get(modules, peft_module(table, tensor).text));
}

/* The parts of a fused tensor go together. */
static bool is_written(const json_t *modules, const TensorTable *table, const Tensor *tensor) {
    const Tensor *first = tensor - tensor->in_hf.part;
    for (const Tensor *part = first; part < first + tensor->in_hf.parts; part++)
        if (part->storage == STORAGE_OWN)
            return true;
    return bits_of(modules, table, tensor) == HAS_OWN;
}

bool peft_export_needs_base(const TensorTable *table) {
    json_t *modules = survey_modules(table);
    bool needs = false;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        needs |= tensor->storage != STORAGE_OWN && is_written(modules, table, tensor);
    json_decref(modules);
    return needs;
}

static void add_tensor(Contents *contents, int index, const char *name) {
    Tensor tensor = contents->model->table->tensors[index];
    snprintf(tensor.name, sizeof tensor.name, "%.*s", (int)sizeof tensor.name - 1, name);
    int count = contents->table.count;
    APPEND(contents->sources, count) = index;
    APPEND(contents->table.tensors, contents->table.count) = tensor;
}

static void list_contents(Contents *contents) {
    const ExportedModel *model = contents->model;
    const TensorTable *table = model->table;
    json_t *modules = survey_modules(table), *bits;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (!is_written(modules, table, tensor))
            continue;
        json_int_t has = tensor->kind == TENSOR_PLAIN ? bits_of(modules, table, tensor) : 0;
        const char *under = has & HAS_LORA         ? PEFT_UNDER_LORA
                            : has & HAS_TOKEN_ROWS ? PEFT_UNDER_TOKENS
                                                   : "";
        add_tensor(contents, (int)(tensor - table->tensors), peft_name(table, tensor, under).text);
        contents->has_biases |= tensor->is_bias && has & HAS_LORA;
    }
    const char *module;
    json_object_foreach(modules, module, bits) {
        json_int_t has = json_integer_value(bits);
        if (has)
            json_array_append_new(has & HAS_LORA         ? contents->targets
                                  : has & HAS_TOKEN_ROWS ? contents->token_modules
                                                         : contents->saved_modules,
                                  json_string(module));
    }
    if (model->config->tied && bits_of(modules, table, table->tensors) == HAS_OWN) {
        add_tensor(contents, EMBEDDING_TENSOR, PEFT_PREFIX HEAD_MODULE ".weight");
        json_array_append_new(contents->saved_modules, json_string(HEAD_MODULE));
    }
    json_decref(modules);
}

/* Where every block has LoRA on a module, the module's last name stands for all of them, which is
 * the form that inference servers read. */
static json_t *shorten_targets(const json_t *targets, const TensorTable *table) {
    json_t *wanted = json_object(), *whole = json_object(), *names = json_object(),
           *list = json_array();
    for (size_t i = 0; i < json_array_size(targets); i++)
        json_object_set(wanted, json_string_value(json_array_get(targets, i)), json_true());
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        Path module = peft_module(table, tensor);
        const char *dot = strrchr(module.text, '.');
        if (dot && !json_object_get(wanted, module.text))
            json_object_set(whole, dot + 1, json_true());
    }
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *module = json_string_value(json_array_get(targets, i));
        const char *last = strrchr(module, '.') + 1,
                   *name = json_object_get(whole, last) ? module : last;
        if (!json_object_get(names, name))
            json_array_append_new(list, json_string(name));
        json_object_set(names, name, json_true());
    }
    json_decref(wanted);
    json_decref(whole);
    json_decref(names);
    return list;
}

static json_t *token_indices(const Contents *contents) {
    const LoraConfig *lora = &contents->model->config->lora;
    json_t *ids = json_array(), *by_module = json_object();
    for (int64_t row = 0; row < lora_token_count(lora); row++)
        json_array_append_new(ids, json_integer(adapter_row_token(lora, row)));
    for (size_t i = 0; i < json_array_size(contents->token_modules); i++) {
        const char *module = json_string_value(json_array_get(contents->token_modules, i));
        const char *dot = strrchr(module, '.');
        json_object_set(by_module, dot ? dot + 1 : module, ids);
    }
    json_t *indices = lora->head_rows ? by_module : lora->embedding_rows ? ids : json_null();
    json_incref(indices);
    json_decref(ids);
    json_decref(by_module);
    return indices;
}

/* Keys that older versions of PEFT do not know are there only where they are needed. */
static json_t *adapter_config(const Contents *contents) {
    const ExportedModel *model = contents->model;
    const LoraConfig *lora = &model->config->lora;
    bool saves_modules = json_array_size(contents->saved_modules) > 0;
    json_t *config = json_pack(
        "{s:s, s:s, s:o?, s:I, s:o, s:f, s:b, s:o, s:O?, s:s, s:b, s:b}", "peft_type", "LORA",
        "task_type", "CAUSAL_LM", "base_model_name_or_path",
        model->base ? json_text(model->base) : NULL, "r", (json_int_t)lora->rank, "lora_alpha",
        lora->alpha == floor(lora->alpha) ? json_integer((json_int_t)lora->alpha)
                                          : json_real(lora->alpha),
        "lora_dropout", lora->dropout, "use_rslora", lora->rslora, "target_modules",
        shorten_targets(contents->targets, model->table), "modules_to_save",
        saves_modules ? contents->saved_modules : NULL, "bias",
        contents->has_biases ? "lora_only" : "none", "fan_in_fan_out",
        model->config->family->names->transposed, "inference_mode", true);
    if (json_array_size(contents->token_modules) > 0)
        json_object_set_new(config, "trainable_token_indices", token_indices(contents));
    if (model->config->tied && !lora->embedding_rows &&
        model->table->tensors[EMBEDDING_TENSOR].storage == STORAGE_OWN)
        json_object_set_new(config, "ensure_weight_tying", json_true());
    return config;
}

static Status read_listed(void *context, int thread, int tensor, const char *slot,
                          const Region *region, float *values) {
    const Contents *contents = context;
    const ExportedModel *model = contents->model;
    return model->read(model->context, thread, contents->sources[tensor], slot, region, values);
}

static Status write_adapter(const ExportedModel *model, const ExportRequest *request,
                            ExportWriter *writer) {
    Status status;
    Contents contents = {.model = model,
                         .targets = json_array(),
                         .saved_modules = json_array(),
                         .token_modules = json_array()};
    list_contents(&contents);
    ExportedModel listed = {.table = &contents.table, .read = read_listed, .context = &contents};
    TRY_OR_DONE(export_weights_signed(&listed, request, ADAPTER_WEIGHTS_NAME, writer));
    TRY_OR_DONE(export_writer_put_json(writer, ADAPTER_CONFIG_NAME, adapter_config(&contents)));
    status = export_tokenizer(model, writer);
done:
    json_decref(contents.targets);
    json_decref(contents.saved_modules);
    json_decref(contents.token_modules);
    free(contents.sources);
    tensor_table_free(&contents.table);
    return status;
}

/* A PEFT folder has no place for the model's configuration. */
static void warn_of_changes(const ExportedModel *model) {
    ModelConfig base;
    const json_t *source = model->tokenizer->source_config;
    if (!source || model_config_from_json(source, &base) != OK)
        return;
    base.vocabulary = model->config->vocabulary;
    base.tied = model->config->tied;
    json_t *theirs = model_config_to_json(&base), *ours = model_config_to_json(model->config),
           *value;
    Path keys = {""};
    const char *key;
    json_object_foreach(ours, key, value) {
        if (!json_equal(value, json_object_get(theirs, key)))
            keys = path_format("%s%s%s", keys.text, keys.text[0] ? ", " : "", key);
    }
    json_decref(theirs);
    json_decref(ours);
    if (keys.text[0])
        log_warning(
            "the adapter was trained with other settings than the base model's config.json "
            "has (%s), and cannot carry them; set them when you load it, or export the model",
            keys.text);
}

Status peft_export(const ExportedModel *model, const ExportRequest *request) {
    const ModelConfig *config = model->config;
    TRY(export_files(write_adapter, model, request));
    log_info("exported the adapter of %s to %s: rank %lld on %d matrices, in %s", model->name,
             request->target, (long long)config->lora.rank, adapter_target_count(&config->lora),
             dtype_name(request->dtype));
    warn_of_changes(model);
    if (config->grown_from)
        log_info("the adapter has new tokens: before PEFT loads it, call "
                 "resize_token_embeddings(%lld) on the base model",
                 (long long)config->vocabulary);
    return OK;
}
