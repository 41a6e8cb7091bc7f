#include "engine/cli/config/settings.h"

#include <stdlib.h>
#include <xxhash.h>

#include <stdlib.h>

#include "base/memory.h"

static uint64_t hash_of_shared(const Options *options) {
    json_t *settings = shared_settings(options);
    char *text = json_print(settings);
    uint64_t hash = XXH3_64bits(text, strlen(text));
    free(text);
    json_decref(settings);
    return hash;
}

JobSettings job_settings(const Options *options) {
    return (JobSettings){.flags = hash_of_shared(options),
                         .backend = options->device == AUTO         ? NULL
                                    : options->device == DEVICE_CPU ? "cpu"
                                                                    : "cuda",
                         .device = {.threads = (int)options->threads,
                                    .timeout = options->timeout,
                                    .attention = (AttentionChoice)(options->attention - AUTO),
                                    .deterministic = options->deterministic,
                                    .graphs = options->cuda_graphs},
                         .nproc = (int)options->nproc,
                         .nproc_is_saved = option_origin(options, "nproc") != FROM_FLAG};
}

BlendSettings blend_settings(const Options *options) {
    return (BlendSettings){.weights = options->data_weights,
                           .split = options->split,
                           .token_bytes =
                               options->token_type == AUTO ? 0 : 2 << options->token_type};
}

ObjectiveDataSettings objective_data_settings(const Options *options) {
    return (ObjectiveDataSettings){.objective = options->objective,
                                   .mask_rate = options->mask_rate};
}

ObjectiveKind objective_kind(const Options *options) {
    return options->objective == AUTO ? OBJECTIVE_NEXT_TOKEN : (ObjectiveKind)options->objective;
}

EvaluationPaths evaluation_paths(const Options *options) {
    return (EvaluationPaths){.validation = options->eval_data, .test = options->test_data};
}

static void add_flag(const char *name, const json_t *value, Path *flags) {
    for (size_t i = 0; i < json_array_size(value); i++)
        add_flag(name, json_array_get(value, i), flags);
    char *text = json_is_array(value)    ? NULL
                 : json_is_string(value) ? memory_format("%s", json_bytes_value(value))
                                         : json_dumps(value, JSON_ENCODE_ANY);
    if (text)
        *flags = path_format("%s --%s=%s", flags->text, name, shell_quoted(text).text);
    free(text);
}

/* The flags that have been given, to be typed again. */
static Path flags_for_prepare(const Options *options) {
    Path flags = {""};
    for (int i = 0; i < option_count; i++) {
        const Option *option = &option_table[i];
        if (!(option->commands & COMMAND_PREPARE) || options->origins[i] == FROM_DEFAULT ||
            strcmp(option->name, "out") == 0)
            continue;
        json_t *value = option_get(option, options);
        add_flag(option->name, value, &flags);
        json_decref(value);
    }
    if (options->model && !options->tokenizer)
        flags = path_format("%s --tokenizer %s", flags.text, shell_quoted(options->model).text);
    return flags;
}

ChatSettings chat_settings(const Options *options) {
    const char *name = options->chat_template;
    return (ChatSettings){.template_name = name && strcasecmp(name, "auto") != 0 ? name : NULL,
                          .variables = options->template_variables,
                          .train_on = (TrainOn)options->train_on,
                          .date = chat_date_today()};
}

PreparingSettings preparing_settings(const Options *options) {
    return (PreparingSettings){.tokenizer = options->tokenizer,
                               .eos = options->eos,
                               .rows = {.field = options->field,
                                        .columns = options->columns,
                                        .as_chat = options->as_chat,
                                        .pairs = options->objective == OBJECTIVE_PREFERENCE,
                                        .chat = chat_settings(options)},
                               .added_tokens = options->added_tokens,
                               .with_lora = options->lora_rank > 0,
                               .overwrite = options->overwrite,
                               .skips = options->on_error,
                               .threads = options->threads,
                               .shard_tokens = options->shard_tokens,
                               .holdout = options->holdout,
                               .flags = flags_for_prepare(options)};
}

Budget memory_limits(const Options *options) {
    return (Budget){.device = options->device_memory == AUTO ? NO_LIMIT : options->device_memory,
                    .host = options->host_memory == AUTO ? NO_LIMIT : options->host_memory,
                    .total = NO_LIMIT};
}

/* Stored runs have these two in the names of their folders, even at their defaults. */
static bool names_folders(const Option *option, const char *value) {
    return !option->fallback || strcmp(value, option->fallback) != 0 ||
           strcmp(option->name, "chat-template") == 0 || strcmp(option->name, "on-error") == 0;
}

static void add_token_setting(const Option *option, const json_t *value, Names *names) {
    const char *text = json_is_true(value) ? "true" : json_bytes_value(value);
    if (text && names_folders(option, text)) {
        names_add(names, option->name);
        names_add(names, text);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        add_token_setting(option, json_array_get(value, i), names);
}

/* They name the folders that a run prepares text into, so a stored run depends on their order. */
static Names token_settings(const Options *options) {
    Names names = {0};
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        bool decides = option->commands & COMMAND_PREPARE && option->commands & COMMAND_TRAIN &&
                       strcmp(option->group, "Tokens") == 0;
        json_t *value = decides ? option_get(option, options) : NULL;
        add_token_setting(option, value, &names);
        json_decref(value);
    }
    return names;
}

ModelRequest model_request(const Options *options) {
    return (ModelRequest){.name = options->model,
                          .adapter = options->adapter,
                          .changes = options->model_set,
                          .keep_layers = options->keep_layers,
                          .export_to = options->export_to,
                          .accept_changes = options->accept_changes};
}

StartSettings start_settings(const Options *options) {
    return (StartSettings){.out = options->out,
                           .checkpoint_dir = options->checkpoint_dir,
                           .timeout = options->timeout,
                           .resume = {.from = options->resume,
                                      .reset = options->reset,
                                      .accept_changes = options->accept_changes},
                           .model = model_request(options),
                           .data = {.paths = options->data,
                                    .blend = blend_settings(options),
                                    .objective = objective_data_settings(options),
                                    .evaluation = evaluation_paths(options),
                                    .preparing = preparing_settings(options),
                                    .deciding = token_settings(options)},
                           .export = {.target = options->export_to,
                                      .every = options->export_every,
                                      .run = options->out,
                                      .checkpoint_dir = options->checkpoint_dir,
                                      .tensorboard_dir = options->tensorboard_dir,
                                      .mllog = options->mllog && strcmp(options->mllog, "-") != 0
                                                   ? options->mllog
                                                   : NULL}};
}

void start_settings_free(StartSettings *settings) {
    names_free(&settings->data.deciding);
}

RowShape row_shape(const Options *options) {
    return (RowShape){.seq_len = options->seq_len,
                      .document_mask = options->document_mask,
                      .unpacked = !options->packing};
}

static Ramp ramp_of(int64_t from, int64_t length, RunUnit unit, int64_t full) {
    return length == 0 ? (Ramp){0}
                       : (Ramp){from == AUTO ? divide_up(full, RAMP_STAGES) : from, length, unit};
}

RunUnit unit_in_use(const int64_t lengths[RUN_UNITS], int64_t none) {
    return lengths[IN_TOKENS] != none    ? IN_TOKENS
           : lengths[IN_SAMPLES] != none ? IN_SAMPLES
                                         : IN_STEPS;
}

bool has_batch_ramp(const Options *options) {
    return options->batch_ramp[unit_in_use(options->batch_ramp, 0)] > 0;
}

Phase phase_settings(const Options *options) {
    RunUnit unit = unit_in_use(options->batch_ramp, 0);
    return (Phase){.seq_len = options->seq_len,
                   .global_batch = options->global_batch,
                   .batch_ramp = ramp_of(options->batch_ramp_from, options->batch_ramp[unit], unit,
                                         options->global_batch),
                   .length_ramp = ramp_of(options->seq_len_ramp_from, options->seq_len_ramp_steps,
                                          IN_STEPS, options->seq_len),
                   .seed = options->seed,
                   .shuffle = options->shuffle,
                   .unpacked = !options->packing};
}

Cluster cluster_of(const Job *job) {
    return (Cluster){job->backend, job->settings, job->self->size};
}

Strategy strategy_settings(const Options *options) {
    return (Strategy){.shard = options->shard,
                      .micro_batch = options->micro_batch,
                      .recompute = options->recompute,
                      .save_mode = options->save_mode,
                      .frozen = options->frozen_weights,
                      .tensor = options->tensor_parallel,
                      .context = options->context_parallel,
                      .pipeline = options->pipeline_parallel,
                      .chunks = options->pipeline_chunks,
                      .expert = options->expert_parallel,
                      .reshard_after_forward = options->reshard_after_forward,
                      .offload_activations = options->offload & OFFLOAD_ACTIVATIONS,
                      .offload_optimizer = options->offload & OFFLOAD_OPTIMIZER,
                      .offload_horizon = (int)options->offload_horizon};
}

TrainerConfig trainer_settings(const Options *options, const ModelSource *model,
                               const Cluster *cluster) {
    Phase sizes = phase_settings(options);
    return (TrainerConfig){
        .model = &model->config,
        .table = &model->table,
        .backend = cluster->backend,
        .device = cluster->device,
        .ranks = cluster->ranks,
        .strategy = strategy_settings(options),
        .seq_len = sizes.seq_len,
        .global_batch = sizes.global_batch,
        .documents = objective_documents(objective_kind(options)),
        .batch_ramp = sizes.batch_ramp,
        .length_ramp = sizes.length_ramp,
        .dropping = {options->drop_tokens_from, options->drop_tokens_steps},
        .dtype = precision_dtype((Precision)options->precision),
        .fp8 = options->precision == PRECISION_FP8,
        .gradient_dtype = (DType)options->grad_dtype,
        .reduce_dtype = options->grad_reduce_dtype,
        .state_dtype = (DType)options->optimizer_state,
        .seed = (uint64_t)options->seed,
        .objective = objective_of(objective_kind(options)),
        .loss = {.z_loss = options->z_loss,
                 .preference = {(PreferenceKind)options->preference_loss, options->preference_beta},
                 .distill = {options->teacher != NULL, options->distill_weight,
                             options->distill_temperature}},
        .update = {.optimizer = {.beta1 = options->beta1,
                                 .beta2 = options->beta2,
                                 .epsilon = options->eps},
                   .clip = options->grad_clip,
                   .spike_factor = options->skip_spikes,
                   .loss_scale = options->precision == PRECISION_FP16 ? options->loss_scale : 0},
        .evaluates = options->eval_data.count > 0 || options->test_data.count > 0 || options->split,
        .exports = options->export_to != NULL,
        .saves_to_bucket = options_save_to_bucket(options),
        .exports_to_bucket = options->export_to && path_is_url(options->export_to),
        .profiles = options->profile != NULL,
        .statistics = options->statistics};
}

const Optimizer *chosen_optimizer(const Options *options) {
    static const Optimizer *const choices[] = {&adamw_optimizer, &lamb_optimizer, &muon_optimizer};
    return choices[options->optimizer];
}

GroupingRules grouping_rules(const Options *options, const ModelConfig *model,
                             const Optimizer *optimizer) {
    return (GroupingRules){.optimizer = optimizer,
                           .has_adapter = model->lora.rank > 0,
                           .nf4 = options->frozen_dtype != AUTO,
                           .freeze = options->freeze,
                           .train_also = options->train_also,
                           .weight_decay = options->weight_decay,
                           .weight_decay_rules = options->weight_decay_for,
                           .lr_factor_rules = options->lr_factor};
}

DType export_dtype(int64_t given, int64_t format, SavedCompression weights) {
    if (given != AUTO)
        return (DType)given;
    if (compression_changes_weights(&weights.compression))
        return weights.dtype;
    return format == EXPORT_ADAPTER ? DTYPE_F32 : DTYPE_BF16;
}

json_t *shared_settings(const Options *options) {
    static const char *const own[] = {"model",       "adapter", "out",     "tokenizer",
                                      "data",        "threads", "device",  "device-memory",
                                      "host-memory", "nproc",   "teacher", "reference"};
    json_t *settings = options_to_json(options);
    for (int i = 0; i < COUNT_OF(own); i++)
        json_object_del(settings, own[i]);
    json_object_set_new(settings, "stop-after", json_integer(options->stop_after));
    return settings;
}
