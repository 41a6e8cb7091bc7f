/* Every setting of every command. One table, in option_table.c, drives the flags, --help, --config,
 * the saved configuration and the comparison on resuming. Only engine/cli knows it; cli/config
 * turns it into each module's own settings. */
#pragma once

#include <stddef.h>

#include "base/auto.h"
#include "base/json.h"
#include "base/path.h"
#include "data/sampling/sampler.h"

typedef enum {
    COMMAND_PREPARE = 1 << 0,
    COMMAND_TRAIN = 1 << 1,
    COMMAND_PLAN = 1 << 2,
    COMMAND_GENERATE = 1 << 3,
    COMMAND_EXPORT = 1 << 4,
    COMMAND_INSPECT = 1 << 5,
    COMMAND_DOCTOR = 1 << 6,
    COMMAND_EVAL = 1 << 7,
} CommandBit;

/* A choice's value is its place in the table's list. These follow that, as do the enumerations of
 * the modules that take a choice. */
enum { DEVICE_CUDA, DEVICE_CPU };
enum { OFFLOAD_ACTIVATIONS = 1, OFFLOAD_OPTIMIZER = 2 };

enum { MAX_OPTIONS = 192 };

typedef enum { FROM_DEFAULT, FROM_CONFIG, FROM_FLAG } Origin;

/* Whole numbers, choices and switches are all int64_t. */
typedef struct {
    Names arguments; /* what is not a flag */
    Names typed;     /* each flag's name and then its value, as on the command line */
    char *model, *out, *config;
    Names model_set;

    Names data;
    char *data_weights, *split;
    int64_t token_type, document_mask, packing, part, step, samples;

    int64_t objective; /* ObjectiveKind, or AUTO */
    int64_t preference_loss;
    double preference_beta;
    char *reference;
    double mask_rate;

    int64_t tokens, run_samples;
    double epochs;
    int64_t seq_len, global_batch, micro_batch, steps;
    double lr, min_lr, beta1, beta2, eps, weight_decay, grad_clip;
    int64_t optimizer;
    int64_t schedule, max_skipped_steps, batch_ramp_from, seq_len_ramp_from, seq_len_ramp_steps;
    int64_t warmup[RUN_UNITS], decay[RUN_UNITS], batch_ramp[RUN_UNITS]; /* by the flags' unit */
    double warmup_fraction, schedule_power, z_loss, skip_spikes;
    Names weight_decay_for, lr_factor;

    Names freeze, train_also;
    int64_t lora_rank, rslora, frozen_dtype;
    double lora_alpha, lora_dropout;
    char *lora_targets, *adapter;
    char *teacher, *keep_layers;
    double distill_weight, distill_temperature;

    int64_t quantize_weights, quantize_group, quantize_activations, compress_from;
    char *prune;
    int64_t drop_tokens_from, drop_tokens_steps;

    Names eval_data, test_data;
    int64_t eval_every, eval_batches, keep_best;
    double target_loss, target_accuracy;

    int64_t precision;                   /* Precision */
    int64_t optimizer_state, grad_dtype; /* DType */
    int64_t grad_reduce_dtype;           /* DType, or AUTO */
    double loss_scale;
    int64_t attention, seed, deterministic, shuffle;

    int64_t device, cuda_graphs, threads, nproc;
    double timeout;
    int64_t shard, tensor_parallel, expert_parallel, reshard_after_forward, frozen_weights;
    int64_t context_parallel, pipeline_parallel, pipeline_chunks;
    int64_t recompute, offload, offload_horizon, device_memory, host_memory;

    int64_t save_every, save_mode, keep, keep_every, stop_after, reset, accept_changes;
    double save_every_minutes, max_runtime;
    char *checkpoint_dir, *resume;

    int64_t log_every, tensorboard, statistics;
    char *tensorboard_dir, *mllog, *profile;

    int64_t ranks, ranks_per_node, gpu, search;
    int64_t json, verify, details, overwrite, dtype, max_new_tokens, shard_tokens;
    char *export_to;
    int64_t export_every, export_best, export_dtype, export_format, format, max_shard_size;
    char *tokenizer, *eos, *prompt;
    double temperature, top_p;
    char *field, *system, *chat_template;
    int64_t chat, train_on, as_chat, on_error;
    Names template_variables, columns, added_tokens;
    double holdout;

    Origin origins[MAX_OPTIONS]; /* by place in the table */
} Options;

typedef enum {
    TYPE_TEXT,
    TYPE_TEXTS, /* Names: the flag may be repeated, and YAML gives a list */
    TYPE_INTEGER,
    TYPE_REAL,
    TYPE_BYTES,    /* 80GiB */
    TYPE_DURATION, /* 3h50m */
    TYPE_CHOICE,
    TYPE_CHOICES, /* several, with commas, as bits */
    TYPE_SWITCH,  /* takes no value on the command line */
} OptionType;

/* What a setting is to a run. The first three shape its result: changing one on resuming needs
 * --accept-changes, or a --reset of that part. */
typedef enum {
    ROLE_OPTIMIZER = 1,
    ROLE_SCHEDULE = 2,
    ROLE_DATA = 4,
    ROLE_FREE = 8,    /* saved, and may change */
    ROLE_LAUNCH = 16, /* belongs to one launch, and is not saved */
} OptionRole;

typedef struct {
    const char *group, *name;
    unsigned commands;
    OptionRole role;
    OptionType type;
    size_t offset;
    const char *form; /* "N", "PATH" or the choices with '|' between; "auto" first allows AUTO */
    const char *fallback; /* the default, as it would be typed; NULL for none */
    double min, max;
    const char *help; /* whole sentences */
} Option;

extern const Option option_table[];
extern const int option_count;

/* Applies the defaults, then --config, then the flags. Free the options even if this fails. */
Status options_parse(CommandBit command, int count, char *const *arguments, Options *options);
void options_free(Options *options);
void options_print_help(CommandBit command);

/* Takes the name with '-' or '_'. Fails with the nearest name, or with ours for another trainer's.
 */
Status option_find(CommandBit command, const char *name, const Option **option);
/* What to write in place of another trainer's key, or of its value for a key that we share; NULL
 * for anything else. */
const char *option_name_hint(CommandBit command, const char *name);
const char *option_value_hint(const Option *option, const char *value);
Status option_set(const Option *option, const char *text, Options *options);
/* The value as a JSON number, boolean or string; NULL where it has none. */
json_t *option_get(const Option *option, const Options *options);
Origin option_origin(const Options *options, const char *name);
/* Of options that say the same thing, the one in force: a flag wins over a line of --config, and
 * two of one kind are refused. One at its default counts as not given. `names` ends with NULL;
 * `chosen` is 0 if none was given. */
Status options_choose_one(const Options *options, const char *const *names, int *chosen);
/* The name of an option's choice. */
Path option_choice(const char *name, int64_t value);

/* Expand ~ in paths, and refuse stray URLs, variables and formats that cannot be written. The
 * second is for all but --config. */
Status option_settle_paths(const Option *option, Options *options);
Status options_settle_paths(CommandBit command, Options *options);
/* By --checkpoint-dir, or by the link that it left in --out. */
bool options_save_to_bucket(const Options *options);
/* Asks each bucket that the command will use whether it is there, and lets us in. */
Status options_check_buckets(CommandBit command, const Options *options);

/* All that a run saves, by name. */
json_t *options_to_json(const Options *options);
Status options_read_yaml(CommandBit command, const char *path, Options *options);
