#include "engine/cli/config/adapter_options.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/cli/config/lora_targets.h"
#include "engine/train/objectives/kinds.h"
#include "engine/train/tensor_patterns.h"
#include "models/adapter.h"
#include "models/units/decoder.h"

/* The model without an adapter, and by tensor whether --train-also makes it train whole. */
typedef struct {
    TensorTable table;
    bool *whole;
} Plain;

/* The tokens whose rows an adapter is to train. */
typedef struct {
    bool any;
    int64_t first, end; /* of those that the model's own tokenizer lacks, or its embedding does */
    const int32_t *known;
    int known_count;
} NewTokens;

/* A pattern that matches nothing is refused when the groups are made. */
static Plain plain_of(const ModelConfig *config, const Names *train_also) {
    Plain plain;
    ModelConfig alone = model_without_adapter(config);
    model_tensors(&alone, &plain.table);
    plain.whole = NEW(bool, plain.table.count);
    bool *matched = NEW(bool, plain.table.count);
    for (int p = 0; p < train_also->count; p++) {
        tensor_pattern_match(train_also->items[p], &plain.table, matched);
        for (int i = 0; i < plain.table.count; i++)
            plain.whole[i] |= matched[i];
    }
    free(matched);
    return plain;
}

static Status add_tokens(const NewTokens *tokens, LoraConfig *lora) {
    for (int i = 0; i < tokens->known_count; i++)
        if (tokens->known[i] < tokens->first)
            TRY(adapter_add_token(lora, tokens->known[i]));
    for (int64_t id = tokens->first; id < tokens->end; id++)
        TRY(adapter_add_token(lora, id));
    return OK;
}

static Status make_adapter(const Options *options, const Plain *plain, const NewTokens *tokens,
                           ModelConfig *config) {
    LoraConfig *lora = &config->lora;
    lora->rank = options->lora_rank;
    lora->alpha = options->lora_alpha == AUTO ? (double)lora->rank : options->lora_alpha;
    lora->rslora = options->rslora;
    lora->embedding_rows = tokens->any && !plain->whole[EMBEDDING_TENSOR];
    lora->head_rows = tokens->any && !config->tied && !plain->whole[plain->table.head];
    if (lora->embedding_rows || lora->head_rows)
        TRY(add_tokens(tokens, lora));
    return lora_targets_choose(options->lora_targets ? options->lora_targets : ALL_LINEAR,
                               &plain->table, plain->whole, lora);
}

static Status check_agreement(const Options *options, const Plain *plain, const LoraConfig *lora) {
    if (options->lora_rank != AUTO && options->lora_rank != lora->rank)
        return fail(ERROR_INPUT, "it has rank %lld, and --lora-rank is %lld", (long long)lora->rank,
                    (long long)options->lora_rank);
    if (options->lora_alpha != AUTO && options->lora_alpha != lora->alpha)
        return fail(ERROR_INPUT, "it has alpha %g, and --lora-alpha is %g", lora->alpha,
                    options->lora_alpha);
    if (options->rslora && !lora->rslora)
        return fail(ERROR_INPUT, "it was made without --rslora");
    LoraConfig asked = *lora;
    if (options->lora_targets)
        TRY(lora_targets_choose(options->lora_targets, &plain->table, plain->whole, &asked));
    if (memcmp(asked.targets, lora->targets, sizeof asked.targets) != 0)
        return fail(ERROR_INPUT, "it is on other matrices than --lora-targets %s",
                    options->lora_targets);
    return OK;
}

static Status refuse_strays(const Options *options) {
    const char *stray = options->lora_alpha != AUTO     ? "lora-alpha"
                        : options->lora_dropout != AUTO ? "lora-dropout"
                        : options->lora_targets         ? "lora-targets"
                        : options->rslora               ? "rslora"
                                                        : NULL;
    return stray ? fail(ERROR_INPUT, "--%s needs --lora-rank", stray) : OK;
}

static const char *adapter_folder(const ModelSource *model) {
    return model->resumed            ? model->resumed->folder.text
           : model->peft.table.count ? model->peft.folder.text
                                     : model->where.text;
}

static Status resolve(const Options *options, const ModelSource *model, const Plain *plain,
                      const NewTokens *tokens, ModelConfig *config) {
    const char *folder = adapter_folder(model);
    if (config->lora.rank && tokens->any)
        return fail(
            ERROR_INPUT,
            "the adapter of %s cannot take new tokens; export it as a model, and train that",
            folder);
    if (config->lora.rank)
        return error_context(check_agreement(options, plain, &config->lora),
                             "the adapter of %s cannot change its form", folder);
    if (model->resumed && options->lora_rank > 0)
        return fail(ERROR_INPUT,
                    "%s is of a run without an adapter; to train one on it, give it as --model, "
                    "with another --out",
                    folder);
    return options->lora_rank > 0 ? make_adapter(options, plain, tokens, config)
                                  : refuse_strays(options);
}

static NewTokens grow(const RunVocabulary *vocabulary, ModelConfig *config) {
    int64_t first = min64(vocabulary->first_new, config->vocabulary);
    int64_t end = min64(vocabulary->size, vocabulary->rows);
    if (vocabulary->rows > config->vocabulary) {
        config->grown_from = config->vocabulary;
        config->vocabulary = vocabulary->rows;
    }
    return (NewTokens){first < end || vocabulary->known_count > 0, first, end, vocabulary->known,
                       vocabulary->known_count};
}

/* PEFT adds B·A to such a matrix itself, which leaves no input to drop. */
static Status check_dropout(const Options *options, const Plain *plain, const LoraConfig *lora) {
    const Tensor *parameter = adapter_first_parameter(lora, &plain->table);
    double rate = options->lora_dropout == AUTO ? lora->dropout : options->lora_dropout;
    return parameter && rate > 0
               ? fail(ERROR_INPUT,
                      "LoRA on routed experts and routers, such as %s, has no dropout, as in PEFT; "
                      "give --lora-dropout 0, or leave them out of --lora-targets",
                      parameter->name)
               : OK;
}

Status adapter_options_resolve(const RunVocabulary *vocabulary, ModelSource *model,
                               Options *options) {
    ModelConfig config = model->config;
    NewTokens tokens = model->resumed ? (NewTokens){0} : grow(vocabulary, &config);
    if (config.vocabulary > MODEL_MAX_VOCABULARY)
        return fail(ERROR_INPUT, "the tokenizer has over %d ids", MODEL_MAX_VOCABULARY);
    if (config.layer_input_size && config.vocabulary > config.layer_input_vocabulary)
        return fail(ERROR_INPUT,
                    "the tokenizer has %lld ids, and the model's per-layer embeddings cannot grow "
                    "past their %lld; "
                    "rename tokens that it leaves unused instead of adding new ones",
                    (long long)config.vocabulary, (long long)config.layer_input_vocabulary);
    Plain plain = plain_of(&config, &options->train_also);
    Status status = resolve(options, model, &plain, &tokens, &config);
    if (status == OK)
        status = check_dropout(options, &plain, &config.lora);
    free(plain.whole);
    tensor_table_free(&plain.table);
    TRY(status);
    LoraConfig *lora = &config.lora;
    if (lora->rank) {
        if (options->lora_dropout != AUTO)
            lora->dropout = options->lora_dropout;
        options->lora_rank = lora->rank;
        options->lora_alpha = lora->alpha;
        /* Preferences refuse a rate, so their config.yaml must not have the adapter's. */
        bool is_unused = options->objective == OBJECTIVE_PREFERENCE && lora->dropout > 0;
        options->lora_dropout = is_unused ? AUTO : lora->dropout;
    }
    source_extend(model, &config);
    return OK;
}
