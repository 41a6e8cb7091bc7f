#include "engine/run/resume/companion_source.h"

#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/source_weights.h"
#include "engine/run/resume/differences.h"
#include "models/config/config_json.h"
#include "models/size.h"
#include "shard/cluster/agreement.h"

static const json_t *record_in(const Checkpoint *resumed) {
    return resumed ? json_object_get(resumed->manifest, COMPANION_KEY) : NULL;
}

static const char *text_of(const json_t *record, const char *key) {
    const char *text = json_bytes_value(json_object_get(record, key));
    return text ? text : "";
}

static const char *name_of(const CompanionRequest *request) {
    return request->name ? request->name : request->start.name;
}

static bool trains_only_lora(const TrainerConfig *config) {
    for (int i = 0; i < config->table->count; i++) {
        TensorKind kind = config->table->tensors[i].kind;
        if (kind != TENSOR_LORA_A && kind != TENSOR_LORA_B &&
            (kind != TENSOR_PLAIN || param_groups_train(&config->param_groups, i)))
            return false;
    }
    return true;
}

/* A run that is resumed may have its own checkpoint in place of a model that is gone. Without its
 * adapter a model rounds no activations, so one that came with that is a second copy. */
static bool is_unadapted(const CompanionRequest *request, const ModelSource *model,
                         const json_t *record, const TrainerConfig *config) {
    bool began_without =
        record ? json_is_true(json_object_get(record, "unadapted"))
               : !source_has_overlay(model) && !model->base.config.compression.activation_bits;
    return !request->name && began_without && trains_only_lora(config);
}

/* Under the name that it had, it is looked for where it was: a run that was named may have trained
 * on since, and the working directory may be another. */
static Status locate(const CompanionRequest *request, const Checkpoint *resumed,
                     const char **name) {
    const json_t *record = record_in(resumed);
    const char *before = text_of(record, "path");
    *name = name_of(request);
    if (strcmp(text_of(record, "name"), *name) != 0)
        return OK;
    bool exists = source_exists(*name), has_adapter = !request->name && request->start.adapter;
    if (before[0] && !has_adapter && (is_checkpoint(before) || (!exists && path_exists(before))))
        *name = before;
    else if (!exists)
        return fail(ERROR_INPUT,
                    "%s does not hold its %s, %s, which is gone; restore it, or give its new place "
                    "as --%s",
                    resumed->folder.text, request->role, *name, request->role);
    return OK;
}

/* The model that the run starts from has the rows of the tokens that the run adds, and its rounding
 * to NF4. */
static void match_start(const TrainerConfig *config, ModelSource *source) {
    ModelConfig grown = source->config;
    if (grown.vocabulary < config->model->vocabulary) {
        grown.grown_from = grown.vocabulary;
        grown.vocabulary = config->model->vocabulary;
        grown.layer_input_vocabulary = config->model->layer_input_vocabulary;
        source_extend(source, &grown);
    }
    for (int i = 0; i < source->table.count; i++) {
        Tensor *tensor = &source->table.tensors[i];
        int found = tensor_table_find(config->table, tensor->name, i);
        if (found != NO_TENSOR && param_groups_storage(&config->param_groups, found) == STORAGE_NF4)
            tensor->storage = STORAGE_NF4;
    }
}

static Status check_vocabulary(const CompanionRequest *request, const ModelConfig *own,
                               const ModelConfig *trained) {
    if (own->vocabulary == trained->vocabulary)
        return OK;
    return fail(ERROR_INPUT,
                "the %s %s has another vocabulary, of %lld tokens where the model that trains has "
                "%lld%s; the two must have the same",
                request->role, name_of(request), (long long)own->vocabulary,
                (long long)trained->vocabulary,
                trained->grown_from == own->vocabulary ? " with its new tokens" : "");
}

static const char *kind_of(const ModelConfig *config) {
    return model_is_encoder(config) ? "is an encoder, which fills in masked tokens"
                                    : "predicts the next token";
}

/* The two take the same micro-batches, positions and token types included. */
static Status check_inputs(const CompanionRequest *request, const ModelConfig *own,
                           const ModelConfig *trained) {
    const char *role = request->role, *name = name_of(request);
    if (model_is_encoder(own) != model_is_encoder(trained))
        return fail(ERROR_INPUT, "the %s %s %s, and the model that trains %s", role, name,
                    kind_of(own), kind_of(trained));
    if (model_first_position(own) != model_first_position(trained))
        return fail(ERROR_INPUT,
                    "the %s %s counts positions from %lld, and the model that trains from %lld; "
                    "the two must count alike",
                    role, name, (long long)model_first_position(own),
                    (long long)model_first_position(trained));
    if (own->encoder.token_types < trained->encoder.token_types)
        return fail(
            ERROR_INPUT,
            "the %s %s has a type_vocab_size of %lld, below the %lld of the model that trains",
            role, name, (long long)own->encoder.token_types,
            (long long)trained->encoder.token_types);
    return OK;
}

static Status open_source(const CompanionRequest *request, const TrainerConfig *config,
                          const Checkpoint *resumed, ModelSource *source) {
    const char *name;
    TRY(locate(request, resumed, &name));
    if (request->name) {
        TRY(error_context(source_open(name, NULL, source), "--%s", request->role));
    } else {
        TRY(model_request_open(&request->start, name, request->start.adapter, resumed, source));
        match_start(config, source);
    }
    source->seed = request->seed;
    TRY(check_inputs(request, &source->config, config->model));
    return check_vocabulary(request, &source->config, config->model);
}

static Path described(const json_t *record) {
    if (!record)
        return path_format("none");
    return path_format("the %s %s", text_of(record, "role"),
                       json_present(record, "name") ? text_of(record, "name")
                                                    : "under its adapter");
}

/* All but what comes of its weights. */
static json_t *begin_record(const CompanionSource *companion) {
    const char *role = companion->request.role;
    return companion->kind == COMPANION_NONE ? NULL
           : companion->kind == COMPANION_UNADAPTED
               ? json_pack("{s:s, s:b}", "role", role, "unadapted", true)
               : json_pack("{s:s, s:o}", "role", role, "name",
                           json_bytes(name_of(&companion->request)));
}

static bool agree_in(const json_t *one, const json_t *other, const char *key) {
    const json_t *first = json_object_get(one, key), *second = json_object_get(other, key);
    return first == second || json_equal(first, second);
}

/* In words; empty if there is none. */
static Path change_of_kind(const CompanionSource *companion, const Checkpoint *resumed) {
    const json_t *before = record_in(resumed), *now = companion->record;
    if (agree_in(before, now, "role") && agree_in(before, now, "unadapted"))
        return (Path){""};
    if (!before)
        return path_format("it trained without %s", described(now).text);
    return path_format("it trained with %s, and now has %s", described(before).text,
                       described(now).text);
}

static Status refuse_change(const CompanionSource *companion, const Checkpoint *resumed,
                            const char *change) {
    if (!change[0] || companion->request.start.accept_changes)
        return OK;
    return fail(ERROR_INPUT,
                "%s is of a run with other settings: %s. Put it back, add --accept-changes, or "
                "give another --out",
                resumed->folder.text, change);
}

/* The model that such a run started from is not the one that it has now, and either may be meant.
 */
static Status check_named(const CompanionRequest *request, const Checkpoint *resumed) {
    if (!resumed || !request->role || request->name ||
        strcmp(text_of(record_in(resumed), "role"), request->role) == 0)
        return OK;
    return fail(ERROR_INPUT,
                "%s is of a run that had no %s. Give it as --model, with another --out, to make it "
                "the %s; or name one with --%s, and add --accept-changes",
                resumed->folder.text, request->role, request->role, request->role);
}

Status companion_source_open(const CompanionRequest *request, const ModelSource *model,
                             const Checkpoint *resumed, CompanionSource *companion,
                             TrainerConfig *config) {
    companion_source_close(companion);
    companion->request = *request;
    TRY(check_named(request, resumed));
    bool unadapted = is_unadapted(request, model, record_in(resumed), config);
    if (request->role)
        companion->kind = unadapted ? COMPANION_UNADAPTED : COMPANION_SEPARATE;
    companion->record = begin_record(companion);
    if (resumed)
        TRY(refuse_change(companion, resumed, change_of_kind(companion, resumed).text));
    if (!request->role)
        return OK;
    if (!unadapted)
        TRY(open_source(request, config, resumed, &companion->source));
    const ModelSource *source = unadapted ? model : &companion->source;
    TRY(param_groups_make(&(GroupingRules){0}, &source->table, &companion->groups));
    config->companion = (CompanionConfig){.kind = companion->kind,
                                          .role = request->role,
                                          .evaluates = request->evaluates,
                                          .model = &source->config,
                                          .table = &source->table,
                                          .param_groups = companion->groups};
    return OK;
}

bool companion_request_as_recorded(const Checkpoint *checkpoint, Names *changes,
                                   CompanionRequest *request) {
    const json_t *record = record_in(checkpoint);
    if (strcmp(text_of(record, "role"), request->role) != 0)
        return false;
    const json_t *settings = json_object_get(checkpoint->manifest, "settings");
    const char *place = text_of(record, json_present(record, "path") ? "path" : "name");
    request->seed = (uint64_t)json_integer_value(json_object_get(settings, "seed"));
    if (json_present(settings, request->role)) {
        request->name = place;
        return true;
    }
    const json_t *set = json_object_get(settings, "model-set");
    for (size_t i = 0; i < json_array_size(set); i++)
        if (json_bytes_value(json_array_get(set, i)))
            names_add(changes, json_bytes_value(json_array_get(set, i)));
    request->start =
        (ModelRequest){.name = place,
                       .adapter = json_bytes_value(json_object_get(record, "adapter")),
                       .changes = *changes,
                       .keep_layers = json_bytes_value(json_object_get(settings, "keep-layers"))};
    return true;
}

static Status record_weights(CompanionSource *companion, Readers readers) {
    ModelSource *source = &companion->source;
    json_t *record = companion->record;
    uint64_t checksum;
    TRY(weights_checksum(&source->table, source_read, source, readers, &checksum));
    if (source->kind != SOURCE_FRESH)
        json_object_set_new(record, "path", json_bytes(path_absolute(source->where.text).text));
    /* A run's adapter is in that path already. */
    const char *adapter = companion->request.name ? NULL : companion->request.start.adapter;
    Path folder;
    if (adapter && source->peft.table.count && whole_model_locate(adapter, &folder) == OK)
        json_object_set_new(record, "adapter", json_bytes(path_absolute(folder.text).text));
    json_object_set_new(record, "checksum", json_hex(checksum));
    json_object_set_new(record, "model", model_config_to_json(&source->config));
    if (source->config.lora.rank)
        json_object_set_new(record, "lora_alpha", json_real(source->config.lora.alpha));
    return OK;
}

/* How it differs from the checkpoint's, which has the same role; empty if it does not. */
static Status compare(const CompanionSource *companion, const json_t *before, Path *change) {
    const json_t *now = companion->record;
    *change = (Path){""};
    if (companion->kind != COMPANION_SEPARATE)
        return OK;
    ModelConfig saved;
    Path how = {""};
    TRY(model_config_from_json(json_object_get(before, "model"), &saved));
    differences_add_models(&how, &saved, &companion->source.config);
    if (!how.text[0] && !(agree_in(before, now, "checksum") && agree_in(before, now, "lora_alpha")))
        how = path_format("its weights differ");
    if (how.text[0])
        *change = path_format(
            "%s is not the one that it trained with, which was at %s: %s", described(now).text,
            text_of(before, json_present(before, "path") ? "path" : "name"), how.text);
    return OK;
}

static Status check_against(const CompanionSource *companion, const Checkpoint *resumed) {
    Path change = change_of_kind(companion, resumed);
    if (!change.text[0])
        TRY(error_context(compare(companion, record_in(resumed), &change), "%s",
                          resumed->folder.text));
    TRY(refuse_change(companion, resumed, change.text));
    if (change.text[0])
        log_info("changed from step %lld on: %s", (long long)resumed->step + 1, change.text);
    return OK;
}

static Status open_weights(ModelSource *source, Readers readers) {
    TRY(source_open_weights(source, readers));
    Path lacking = whole_model_lacking(&source->base);
    return lacking.text[0] ? fail(ERROR_INPUT, "%s has no head to give logits with: it lacks %s",
                                  source->where.text, lacking.text)
                           : OK;
}

Status companion_source_open_weights(CompanionSource *companion, const TrainerConfig *config,
                                     const Checkpoint *resumed, Readers readers) {
    if (companion->kind == COMPANION_SEPARATE)
        TRY(error_context(open_weights(&companion->source, readers), "the %s",
                          companion->request.role));
    if (companion->kind == COMPANION_SEPARATE &&
        (resumed || config->strategy.save_mode != SAVE_OFF))
        TRY(record_weights(companion, readers));
    return resumed ? check_against(companion, resumed) : OK;
}

static void log_source(const CompanionSource *companion) {
    const ModelSource *source = &companion->source;
    const char *role = companion->request.role;
    if (source->kind == SOURCE_FRESH && companion->request.name)
        log_warning("--%s %s gives fresh weights, which have learnt nothing", role,
                    companion->request.name);
    log_info("%s: %s, %lld layers of width %lld, frozen, from %s", role,
             model_size_text(&source->config, &source->table).text,
             (long long)source->config.layers, (long long)source->config.hidden,
             source->where.text);
}

Status companion_source_load(CompanionSource *source, Companion *companion, Control *control) {
    if (source->kind == COMPANION_UNADAPTED)
        log_info("%s: the model without its adapter", source->request.role);
    if (source->kind != COMPANION_SEPARATE)
        return OK;
    TRY(error_context(
        sharded_model_load(companion->model, FILL_WEIGHTS, source_read, &source->source), "the %s",
        source->request.role));
    TRY(agree_to_go_on(control, "loading the frozen companion"));
    TRY(sharded_model_ready_weights(companion->model, COMPRESS_NOW));
    log_source(source);
    source_close_weights(&source->source);
    return OK;
}

void companion_source_describe(const CompanionSource *companion, json_t *description) {
    if (companion->record)
        json_object_set_new(description, COMPANION_KEY, json_deep_copy(companion->record));
}

void companion_source_close(CompanionSource *companion) {
    source_close(&companion->source);
    param_groups_free(&companion->groups);
    json_decref(companion->record);
    memset(companion, 0, sizeof *companion);
}
