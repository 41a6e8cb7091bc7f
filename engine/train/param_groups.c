#include "engine/train/param_groups.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"
#include "engine/train/tensor_patterns.h"
#include "models/adapter.h"
#include "models/size.h"

/* Each array is by tensor. */
typedef struct {
    const GroupingRules *rules;
    const TensorTable *table;
    bool *matched; /* by the pattern in hand */
    bool *trains;
    Storage *storage;
} Choice;

/* Makes the tensors that a flag's patterns match train, or not. */
static Status switch_tensors(Choice *choice, const char *flag, const Names *patterns, bool trains) {
    Status status = OK;
    int count = choice->table->count;
    bool *before = memcpy(NEW(bool, count), choice->trains, (size_t)count);
    for (int p = 0; p < patterns->count; p++) {
        TRY_OR_DONE(
            tensor_pattern_select(flag, patterns->items[p], choice->table, choice->matched));
        bool any = false, changes = false;
        for (int i = 0; i < count; i++)
            if (choice->matched[i] && !choice->table->tensors[i].is_buffer) {
                any = true;
                changes |=
                    before[i] != trains || (trains && choice->table->tensors[i].with_adapter);
                choice->trains[i] = trains;
            }
        if (!changes)
            TRY_OR_DONE(fail(ERROR_INPUT, "--%s '%s' has no effect, because all that it matches %s",
                             flag, patterns->items[p],
                             !any     ? "is a buffer, which never trains"
                             : trains ? "trains already; it goes with --lora-rank or --freeze"
                                      : "is frozen already under the adapter"));
    }
done:
    free(before);
    return status;
}

static Status check_still_frozen(const Choice *choice) {
    const Names *patterns = &choice->rules->freeze;
    for (int p = 0; p < patterns->count; p++) {
        bool freezes = false;
        tensor_pattern_match(patterns->items[p], choice->table, choice->matched);
        for (int i = 0; i < choice->table->count; i++)
            freezes |= choice->matched[i] && !choice->trains[i];
        if (!freezes)
            return fail(ERROR_INPUT, "--freeze '%s' has no effect, because --train-also undoes it",
                        patterns->items[p]);
    }
    return OK;
}

static Status check_adapter_tensor(const Choice *choice, int index) {
    const Tensor *tensor = &choice->table->tensors[index];
    if (tensor->kind == TENSOR_LORA_B && tensor->follows &&
        choice->trains[index] != choice->trains[index - 1])
        return fail(ERROR_INPUT, "%s must train whole or not at all", hf_name(tensor).text);
    if (tensor->kind == TENSOR_TOKEN_ROWS && choice->trains[tensor->adapts])
        return fail(ERROR_INPUT,
                    "%s cannot train whole, because the adapter has rows of its own for it",
                    choice->table->tensors[tensor->adapts].name);
    return OK;
}

static Status choose_trained(Choice *choice) {
    const GroupingRules *rules = choice->rules;
    const TensorTable *table = choice->table;
    for (int i = 0; i < table->count; i++)
        choice->trains[i] = !table->tensors[i].is_buffer &&
                            (!rules->has_adapter || table->tensors[i].kind != TENSOR_PLAIN ||
                             table->tensors[i].with_adapter);
    TRY(switch_tensors(choice, "freeze", &rules->freeze, false));
    TRY(switch_tensors(choice, "train-also", &rules->train_also, true));
    TRY(check_still_frozen(choice));
    for (int i = 0; i < table->count; i++)
        TRY(check_adapter_tensor(choice, i));
    return memchr(choice->trains, true, (size_t)table->count)
               ? OK
               : fail(ERROR_INPUT, "--freeze leaves nothing to train");
}

static Status choose_storage(Choice *choice) {
    const GroupingRules *rules = choice->rules;
    const TensorTable *table = choice->table;
    bool any_nf4 = false;
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i];
        Storage *storage = &choice->storage[i];
        *storage = choice->trains[i] ? STORAGE_OWN : tensor->storage;
        /* A router is small, and rounding it would send tokens elsewhere. */
        if (rules->nf4 && *storage == STORAGE_BASE && is_block_matrix(table, tensor) &&
            !tensor->is_router)
            *storage = STORAGE_NF4;
        if (*storage == STORAGE_NF4 && !tensor_fits_nf4(tensor))
            return fail(ERROR_INPUT,
                        "--frozen-dtype nf4 cannot store %s: its blocks of %d values would cross "
                        "from one of its fused parts to the next",
                        hf_name(tensor).text, NF4_BLOCK);
        any_nf4 |= *storage == STORAGE_NF4;
    }
    if (rules->nf4 && !any_nf4)
        return fail(ERROR_INPUT, "--frozen-dtype nf4 has no effect, because no matrix of the base "
                                 "model's blocks is frozen; add --lora-rank or --freeze");
    for (int i = 0; i < table->count; i++)
        if (choice->storage[i] == STORAGE_BASE &&
            (!rules->optimizer || (!rules->has_adapter && !any_nf4)))
            choice->storage[i] = STORAGE_OWN;
    return OK;
}

/* The kinds of group that come before those of each Storage. */
enum { TRAINED = -2, TRAINED_OTHERWISE = -1 };

static int kind_of(const Choice *choice, int index) {
    const Optimizer *optimizer = choice->rules->optimizer;
    if (!choice->trains[index])
        return (int)choice->storage[index];
    return !optimizer->takes || optimizer->takes(choice->table, &choice->table->tensors[index])
               ? TRAINED
               : TRAINED_OTHERWISE;
}

static TensorSort sort_of(const Tensor *tensor) {
    if (tensor->is_buffer)
        return tensor->in_hf.fp32 ? SORT_FP32_BUFFERS : SORT_BUFFERS;
    return tensor->split == SPLIT_EXPERTS ? SORT_EXPERTS : SORT_USUAL;
}

/* Adds a group for the tensors that train or have that storage, if there are any. */
static void add_group(const Choice *choice, int kind, TensorSort sort, ParamGrouping *groups) {
    bool used = false;
    for (int i = 0; i < choice->table->count; i++)
        if (kind_of(choice, i) == kind && sort_of(&choice->table->tensors[i]) == sort) {
            groups->group_of[i] = groups->count;
            used = true;
        }
    if (!used)
        return;
    groups->sorts[groups->count] = sort;
    const Optimizer *optimizer = choice->rules->optimizer;
    groups->optimizers[groups->count] = kind == TRAINED             ? optimizer
                                        : kind == TRAINED_OTHERWISE ? optimizer->others
                                                                    : NULL;
    groups->storage[groups->count++] = kind <= TRAINED_OTHERWISE ? STORAGE_OWN : (Storage)kind;
}

/* What trains comes first, and then each kind of storage. */
static void fill_groups(const Choice *choice, ParamGrouping *groups) {
    for (int kind = TRAINED; kind <= STORAGE_NF4; kind++)
        for (TensorSort sort = 0; sort < SORT_COUNT; sort++)
            add_group(choice, kind, sort, groups);
}

static Status apply(const Choice *choice, const char *flag, const char *text, bool is_decay,
                    ParamOptions *options) {
    const char *equals = strrchr(text, '=');
    char *end = NULL;
    double value = equals ? strtod(equals + 1, &end) : -1;
    if (!(value >= 0 && value <= 1e6) || !end || end == equals + 1 || *end)
        return fail(ERROR_INPUT,
                    "--%s is '%s'; it takes a pattern and a number, such as '*embed*=0'", flag,
                    text);
    Path pattern = path_format("%.*s", (int)(equals - text), text);
    TRY(tensor_pattern_select(flag, pattern.text, choice->table, choice->matched));
    bool counts = false;
    for (int i = 0; i < choice->table->count; i++)
        if (choice->matched[i]) {
            *(is_decay ? &options[i].weight_decay : &options[i].lr_factor) = value;
            counts |= choice->trains[i];
        }
    return counts ? OK
                  : fail(ERROR_INPUT, "--%s: '%s' matches only frozen tensors", flag, pattern.text);
}

static Status choose_options(const Choice *choice, ParamOptions *options) {
    const GroupingRules *rules = choice->rules;
    for (int i = 0; i < choice->table->count; i++)
        options[i] = (ParamOptions){
            .weight_decay = choice->table->tensors[i].is_matrix ? rules->weight_decay : 0,
            .lr_factor = 1};
    const Names *decays = &rules->weight_decay_rules, *factors = &rules->lr_factor_rules;
    for (int i = 0; i < decays->count; i++)
        TRY(apply(choice, "weight-decay-for", decays->items[i], true, options));
    for (int i = 0; i < factors->count; i++)
        TRY(apply(choice, "lr-factor", factors->items[i], false, options));
    return OK;
}

static Status check_optimizer(const Choice *choice, const ParamGrouping *groups) {
    const Optimizer *optimizer = choice->rules->optimizer;
    if (param_groups_optimizer(groups) != optimizer)
        return fail(ERROR_INPUT,
                    "--optimizer %s has no effect, because no matrix of the blocks trains",
                    optimizer->name);
    bool decays = false;
    for (int i = 0; i < choice->table->count; i++)
        decays |= choice->trains[i] && groups->options[i].weight_decay != 0;
    if (optimizer == &lamb_optimizer && !decays)
        log_warning("LAMB gives a trust ratio only to tensors that decay, as apex does, and none "
                    "does, so every step is Adam's");
    return OK;
}

Status param_groups_make(const GroupingRules *rules, const TensorTable *table,
                         ParamGrouping *groups) {
    Status status;
    *groups = (ParamGrouping){.group_of = NEW(int, table->count),
                              .options = NEW(ParamOptions, table->count)};
    Choice choice = {rules, table, NEW(bool, table->count), NEW(bool, table->count),
                     NEW(Storage, table->count)};
    if (rules->optimizer)
        TRY_OR_DONE(choose_trained(&choice));
    TRY_OR_DONE(choose_storage(&choice));
    fill_groups(&choice, groups);
    TRY_OR_DONE(choose_options(&choice, groups->options));
    status = check_optimizer(&choice, groups);
done:
    free(choice.matched);
    free(choice.trains);
    free(choice.storage);
    return status;
}

void param_groups_free(ParamGrouping *groups) {
    free(groups->group_of);
    free(groups->options);
    *groups = (ParamGrouping){0};
}

bool param_groups_train_tied(const ParamGrouping *groups, const TensorTable *table) {
    for (int i = 0; i < table->count && table->tensors[i].unit == EMBEDDING_UNIT; i++)
        if (is_tied_tensor(table, i) && param_groups_train(groups, i))
            return true;
    return false;
}

bool param_groups_freeze_any(const ParamGrouping *groups) {
    for (int group = 0; group < groups->count; group++)
        if (!groups->optimizers[group] && !param_group_has_buffers(groups, group))
            return true;
    return false;
}

bool param_groups_need_base(const ParamGrouping *groups) {
    return groups->storage[groups->count - 1] != STORAGE_OWN;
}

int64_t param_groups_trained_elements(const ParamGrouping *groups, const TensorTable *table) {
    int64_t elements = 0;
    for (int i = 0; i < table->count; i++)
        if (param_groups_train(groups, i))
            elements += tensor_elements(&table->tensors[i]);
    return elements;
}

int64_t param_groups_adam_elements(const ParamGrouping *groups, const TensorTable *table) {
    int64_t elements = 0;
    for (int i = 0; i < table->count; i++)
        if (param_groups_train(groups, i) &&
            strcmp(groups->optimizers[groups->group_of[i]]->slots[0], adamw_optimizer.slots[0]) ==
                0)
            elements += tensor_elements(&table->tensors[i]);
    return elements;
}

int param_groups_lowest_trained(const ParamGrouping *groups, const TensorTable *table) {
    for (int i = 0; i < table->count; i++)
        if (param_groups_train(groups, i))
            return table->tensors[i].unit;
    return table->units;
}

TokenFlops *param_groups_unit_flops(const ParamGrouping *groups, const ModelConfig *config,
                                    const TensorTable *table) {
    int lowest = param_groups_lowest_trained(groups, table);
    TokenFlops *flops = NEW(TokenFlops, table->units);
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i];
        int unit = i == table->head ? head_unit(table) : tensor->unit;
        bool on_targets = i == table->head || (tensor->is_matrix && tensor->head == HEAD_MASKED_LM);
        double *sum = on_targets ? &flops[unit].per_target : &flops[unit].fixed;
        if (on_targets || (tensor->is_matrix && is_block_unit(table, unit)))
            *sum += 2.0 * (1 + (unit >= lowest) + param_groups_train(groups, i)) *
                    (double)tensor_active_elements(config, tensor);
    }
    for (int layer = 0; layer < config->layers; layer++) {
        LayerSpec spec = model_layer(config, layer);
        int64_t sizes = spec.attention.head_size + attention_value_size(&spec.attention);
        TokenFlops *own = &flops[block_unit(layer)];
        own->window = (double)spec.attention.window;
        if (spec.mixer == MIXER_ATTENTION || spec.mixer == MIXER_LATENT)
            *(own->window > 0 ? &own->per_position_in_window : &own->per_position) =
                (block_unit(layer) >= lowest ? 3 : 1) * (spec.attention.bidirectional ? 2 : 1) *
                (double)(spec.attention.heads * sizes);
    }
    return flops;
}

/* Of all units but so many at each end. */
static TokenFlops flops_within(const ParamGrouping *groups, const ModelConfig *config,
                               const TensorTable *table, int margin) {
    TokenFlops *by_unit = param_groups_unit_flops(groups, config, table),
               flops = {.window = (double)config->window};
    for (int unit = margin; unit < table->units - margin; unit++) {
        flops.fixed += by_unit[unit].fixed;
        flops.per_target += by_unit[unit].per_target;
        flops.per_position += by_unit[unit].per_position;
        flops.per_position_in_window += by_unit[unit].per_position_in_window;
    }
    free(by_unit);
    return flops;
}

TokenFlops param_groups_flops(const ParamGrouping *groups, const ModelConfig *config,
                              const TensorTable *table) {
    return flops_within(groups, config, table, 0);
}

TokenFlops param_groups_inner_flops(const ParamGrouping *groups, const ModelConfig *config,
                                    const TensorTable *table) {
    return flops_within(groups, config, table, block_unit(1));
}

Path param_groups_summary(const ParamGrouping *groups, const ModelConfig *config,
                          const TensorTable *table) {
    const LoraConfig *lora = &config->lora;
    double trained = (double)param_groups_trained_elements(groups, table);
    Path text = path_format("%s parameters, %.3g%% of the model", figure_count(trained).text,
                            100 * trained / (double)tensor_table_parameters(table));
    if (lora->rank)
        text = path_format("%s; LoRA of rank %lld and alpha %g on %d matrices", text.text,
                           (long long)lora->rank, lora->alpha, adapter_target_count(lora));
    if (lora->token_ranges)
        text =
            path_format("%s, and the rows of %lld token%s", text.text,
                        (long long)lora_token_count(lora), lora_token_count(lora) == 1 ? "" : "s");
    if (groups->storage[groups->count - 1] == STORAGE_NF4)
        text = path_format("%s; frozen matrices are in NF4", text.text);
    return text;
}
