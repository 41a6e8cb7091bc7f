#include "checkpoint/peft/peft_export.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/export.h"
#include "checkpoint/hf/export_weights.h"
#include "checkpoint/peft/peft_names.h"
#include "checkpoint/peft/peft_stacks.h"
#include "checkpoint/peft/peft_wrapping.h"
#include "models/config/config_json.h"
#include "models/config/family.h"
#include "models/config/wrapper.h"

/* What a module has, as bits. */
enum { HAS_LORA = 1, HAS_TOKEN_ROWS = 2, HAS_OWN = 4 };

/* The file's tensors. */
typedef struct {
    const ExportedModel *model;
    TensorTable table; /* under PEFT's names */
    int *sources;      /* by those: the index in the model's table */
    json_t *saved_modules, *token_modules;
    bool has_biases; /* of modules with LoRA */
    int held;        /* the B of a stack that is being written, or NO_TENSOR */
    float *values;   /* all of that */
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

/* A tied head is saved with its embedding, and an encoder's has a bias. */
static bool repeats_bias(const json_t *modules, const TensorTable *table) {
    return table->head_bias != NO_TENSOR && bits_of(modules, table, table->tensors) == HAS_OWN;
}

bool peft_export_needs_base(const TensorTable *table) {
    json_t *modules = survey_modules(table);
    bool needs =
        repeats_bias(modules, table) && table->tensors[table->head_bias].storage != STORAGE_OWN;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        needs |= tensor->storage != STORAGE_OWN && is_written(modules, table, tensor);
    json_decref(modules);
    return needs;
}

/* PEFT saves a whole stack as it is in memory, and never apart. */
static void add_tensor(Contents *contents, int index, const char *name) {
    static const StackFiles fused = {.form = STACKS_FUSED};
    const TensorTable *table = contents->model->table;
    Tensor tensor = table->tensors[index];
    if (tensor.stack && tensor.kind != TENSOR_PLAIN)
        tensor = peft_stack_in_file(table, &tensor, false);
    else if (hf_is_published_apart(&tensor))
        tensor.in_hf.stack = &fused;
    HfWrapping wrapping =
        wrapper_of(contents->model->tokenizer->source_config) ? HF_WRAPPED : HF_ALONE;
    snprintf(tensor.name, sizeof tensor.name, PEFT_PREFIX "%.*s",
             (int)(sizeof tensor.name - sizeof PEFT_PREFIX),
             hf_name_wrapped(table, name + strlen(PEFT_PREFIX), wrapping).text);
    int count = contents->table.count;
    APPEND(contents->sources, count) = index;
    APPEND(contents->table.tensors, contents->table.count) = tensor;
}

/* PEFT would save those too. It loads such a module's own parameters without its being listed. */
static bool has_inner_modules(json_t *modules, const char *module) {
    const char *other;
    json_t *bits;
    json_object_foreach(modules, other, bits) {
        if (starts_with(other, module) && other[strlen(module)] == '.')
            return true;
    }
    return false;
}

static void list_contents(Contents *contents) {
    const ExportedModel *model = contents->model;
    const TensorTable *table = model->table;
    json_t *modules = survey_modules(table), *bits;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (!is_written(modules, table, tensor))
            continue;
        json_int_t has = tensor->kind == TENSOR_PLAIN ? bits_of(modules, table, tensor) : 0;
        const char *under = has & HAS_LORA && !tensor->stack ? PEFT_UNDER_LORA
                            : has & HAS_TOKEN_ROWS           ? PEFT_UNDER_TOKENS
                                                             : "";
        add_tensor(contents, (int)(tensor - table->tensors),
                   peft_name(&model->config->lora, table, tensor, under).text);
        contents->has_biases |= tensor->is_bias && has & HAS_LORA;
    }
    const char *module;
    json_object_foreach(modules, module, bits) {
        json_int_t has = json_integer_value(bits);
        if (has && !(has & HAS_LORA) && !has_inner_modules(modules, module))
            json_array_append_new(has & HAS_TOKEN_ROWS ? contents->token_modules
                                                       : contents->saved_modules,
                                  json_string(module));
    }
    if (model->config->tied && bits_of(modules, table, table->tensors) == HAS_OWN) {
        add_tensor(contents, EMBEDDING_TENSOR,
                   path_format(PEFT_PREFIX "%s.weight", hf_head_module(table)).text);
        json_array_append_new(contents->saved_modules, json_string(hf_head_module(table)));
    }
    if (repeats_bias(modules, table))
        add_tensor(contents, table->head_bias,
                   path_format(PEFT_PREFIX "%s.bias", table->head_module).text);
    json_decref(modules);
}

/* What a target is listed by: a module's name, or a parameter's. */
static Path target_name(const TensorTable *table, const Tensor *tensor, bool parameter) {
    Path module = peft_module(table, tensor);
    return parameter ? path_format("%s%s", module.text, strrchr(tensor->name, '.')) : module;
}

/* A module's last name, with the parameter's after it. */
static const char *short_name(const char *name, bool parameter) {
    const char *start = name + strlen(name);
    for (int dots = parameter ? 2 : 1; start > name && dots > 0;)
        dots -= *--start == '.';
    return *start == '.' ? start + 1 : start;
}

/* The short names that would mean more than what has LoRA. For some families PEFT takes those that
 * the experts' modules once had to mean the stacks too. */
static json_t *ambiguous_names(const LoraConfig *lora, const TensorTable *table, bool parameters) {
    json_t *names = json_object();
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        bool stands_for_module =
            tensor->kind == TENSOR_PLAIN && !tensor->is_bias && !tensor->in_hf.part;
        if (stands_for_module && !(adapter_can_target(table, tensor) && lora_adapts(lora, tensor)))
            json_object_set(names,
                            short_name(target_name(table, tensor, parameters).text, parameters),
                            json_true());
        const StackFiles *old = hf_is_published_apart(tensor) ? tensor->in_hf.stack : NULL;
        for (int i = 0; old && i < 3; i++)
            json_object_set(names, (const char *[]){old->gate, old->up, old->down}[i], json_true());
    }
    return names;
}

/* target_parameters, or target_modules. Where every block has LoRA on one, its short name stands
 * for all of them, which is the form that inference servers read. */
static json_t *list_targets(const LoraConfig *lora, const TensorTable *table, bool parameters) {
    json_t *ambiguous = ambiguous_names(lora, table, parameters), *listed = json_object(),
           *list = json_array();
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (!adapter_can_target(table, tensor) || !lora_adapts(lora, tensor) ||
            adapter_target_is_parameter(tensor) != parameters)
            continue;
        Path whole = target_name(table, tensor, parameters);
        const char *name = short_name(whole.text, parameters);
        name = json_object_get(ambiguous, name) ? whole.text : name;
        if (!json_object_get(listed, name))
            json_array_append_new(list, json_string(name));
        json_object_set(listed, name, json_true());
    }
    json_decref(ambiguous);
    json_decref(listed);
    return list;
}

static json_t *plain_number(double value) {
    return value == floor(value) ? json_integer((json_int_t)value) : json_real(value);
}

/* PEFT refuses dropout on these, which only an adapter that was read, and not trained, can have. */
static void add_parameters(const LoraConfig *lora, const TensorTable *table, json_t *config) {
    json_t *ranks = json_object(), *alphas = json_object();
    for (const Tensor *stack = table->tensors; stack < table->tensors + table->count; stack++) {
        if (!stack->stack || !adapter_can_target(table, stack) || !lora_adapts(lora, stack) ||
            !lora->stacks[stack->in_hf.gated].rank)
            continue;
        const char *key = short_name(stack->name, true);
        json_object_set_new(ranks, key, json_integer(lora_size(lora, stack).rank));
        json_object_set_new(alphas, key, plain_number(lora_size(lora, stack).alpha));
    }
    json_object_set_new(config, "target_parameters", list_targets(lora, table, true));
    json_object_set_new(config, "rank_pattern", ranks);
    json_object_set_new(config, "alpha_pattern", alphas);
    json_object_set_new(config, "lora_dropout", json_real(0));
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
    json_t *config =
        json_pack("{s:s, s:s?, s:o?, s:I, s:o, s:f, s:b, s:o, s:O?, s:s, s:b, s:b}", "peft_type",
                  "LORA", "task_type", model_is_encoder(model->config) ? NULL : "CAUSAL_LM",
                  "base_model_name_or_path", model->base ? json_text(model->base) : NULL, "r",
                  (json_int_t)lora->rank, "lora_alpha", plain_number(lora->alpha), "lora_dropout",
                  lora->dropout, "use_rslora", lora->rslora, "target_modules",
                  list_targets(lora, model->table, false), "modules_to_save",
                  saves_modules ? contents->saved_modules : NULL, "bias",
                  contents->has_biases ? "lora_only" : "none", "fan_in_fan_out",
                  model->config->family->names->transposed, "inference_mode", true);
    if (adapter_first_parameter(lora, model->table))
        add_parameters(lora, model->table, config);
    if (json_array_size(contents->token_modules) > 0)
        json_object_set_new(config, "trainable_token_indices", token_indices(contents));
    if (model->config->tied && !lora->embedding_rows &&
        model->table->tensors[EMBEDDING_TENSOR].storage == STORAGE_OWN)
        json_object_set_new(config, "ensure_weight_tying", json_true());
    if (wrapper_of(model->tokenizer->source_config))
        peft_wrap_config(model->table, config);
    return config;
}

static Status read_listed(void *context, int thread, int tensor, const char *slot,
                          const Region *region, float *values) {
    Contents *contents = context;
    const ExportedModel *model = contents->model;
    int index = contents->sources[tensor];
    const Tensor *own = &model->table->tensors[index];
    if (own->kind != TENSOR_LORA_B || !own->stack)
        return model->read(model->context, thread, index, slot, region, values);
    if (contents->held != index) {
        contents->values = memory_resize(contents->values, tensor_elements(own), sizeof(float));
        TRY(model->read(model->context, thread, index, slot,
                        &(Region){tensor_box(own), 0, tensor_elements(own)}, contents->values));
        contents->held = index;
    }
    peft_stack_write_b(model->table, index, contents->values, region, values);
    return OK;
}

static Status write_adapter(const ExportedModel *model, const ExportRequest *request,
                            ExportWriter *writer) {
    Status status;
    Contents contents = {.model = model,
                         .held = NO_TENSOR,
                         .saved_modules = json_array(),
                         .token_modules = json_array()};
    list_contents(&contents);
    ExportedModel listed = {.table = &contents.table, .read = read_listed, .context = &contents};
    TRY_OR_DONE(export_weights_signed(&listed, request, ADAPTER_WEIGHTS_NAME, writer));
    TRY_OR_DONE(export_writer_put_json(writer, ADAPTER_CONFIG_NAME, adapter_config(&contents)));
    status = export_tokenizer(model, writer);
done:
    free(contents.values);
    json_decref(contents.saved_modules);
    json_decref(contents.token_modules);
    free(contents.sources);
    tensor_table_free(&contents.table);
    return status;
}

/* A PEFT folder has no place for the model's configuration. */
static void warn_of_changes(const ExportedModel *model) {
    ModelConfig base;
    json_t *source = NULL;
    bool known = wrapper_text_config(model->tokenizer->source_config, &source) == OK &&
                 model_config_from_json(source, &base) == OK;
    json_decref(source);
    if (!known)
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
