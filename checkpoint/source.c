#include "checkpoint/source.h"

#include <stdlib.h>

#include "base/log.h"
#include "checkpoint/hf/hub.h"
#include "data/tokenizer/classes.h"
#include "data/tokenizer/vocab_txt.h"
#include "models/config/family.h"
#include "models/config/presets.h"
#include "models/units/decoder.h"

bool source_exists(const char *name) {
    Path folder;
    json_t *preset = model_preset(name);
    bool exists = preset || path_exists(name) || hub_find(name, &folder) == OK;
    json_decref(preset);
    return exists;
}

/* A tensor is kept as `like`'s of the same name is, or else as the run's own. */
static void take(ModelSource *source, const ModelConfig *config, const TensorTable *like) {
    TensorTable table;
    model_tensors(config, &table);
    for (int i = 0, hint = 0; i < table.count; i++) {
        int found = tensor_table_find(like, table.tensors[i].name, hint);
        if (found == NO_TENSOR)
            continue;
        table.tensors[i].storage = like->tensors[found].storage;
        table.tensors[i].with_adapter = like->tensors[found].with_adapter;
        hint = found;
    }
    tensor_table_free(&source->table);
    source->table = table;
    source->config = *config;
}

void source_extend(ModelSource *source, const ModelConfig *config) {
    take(source, config, &source->table);
}

Status source_keep_layers(ModelSource *source, const KeptLayers *kept) {
    if (source_has_overlay(source))
        return fail(ERROR_INPUT,
                    "it cannot cut an adapter, or a run that lies over a base model; export that "
                    "as a whole model first");
    const TensorTable *whole = &source->base.table;
    ModelConfig cut;
    TRY(kept_layers_cut(kept, &source->config, &cut));
    cut.compression = source->config.compression;
    take(source, &cut, &(TensorTable){0});
    for (int i = 0; i < source->table.count; i++) {
        Tensor *tensor = &source->table.tensors[i];
        Path name = kept_layers_whole_name(kept, &cut, tensor->name);
        tensor->storage = whole->tensors[tensor_table_find(whole, name.text, i)].storage;
    }
    source->kept = *kept;
    return OK;
}

/* `config` is the checkpoint's but for --model-set. */
static void take_checkpoint(ModelSource *source, ModelConfig config, const Checkpoint *checkpoint) {
    config.vocabulary = checkpoint->config.vocabulary;
    config.tied = checkpoint->config.tied;
    config.grown_from = checkpoint->config.grown_from;
    config.lora = checkpoint->config.lora;
    take(source, &config, &checkpoint->table);
    json_decref(source->base_record);
    source->base_record = json_deep_copy(checkpoint_base(checkpoint));
}

/* What it trained beside its adapter goes on training with it. */
static void take_partial(ModelSource *source, const ModelConfig *config) {
    const Checkpoint *partial = &source->partial;
    source->kind = SOURCE_CHECKPOINT;
    source->where = partial->folder;
    ModelConfig trained = *config;
    trained.compression.activation_bits = partial->compressed.compression.activation_bits;
    take_checkpoint(source, trained, partial);
    for (int i = 0; i < source->table.count && source->config.lora.rank; i++) {
        Tensor *tensor = &source->table.tensors[i];
        tensor->with_adapter = tensor->kind == TENSOR_PLAIN && checkpoint_trains(partial, i);
    }
}

void source_follow(ModelSource *source, Checkpoint *resumed) {
    const char *recorded = base_model_path(checkpoint_base(resumed));
    const WholeModel *base = &source->base;
    /* A run that was named as the model may have trained on since. */
    if (recorded && (base->kind == SOURCE_HUGGING_FACE ||
                     (base->kind == SOURCE_CHECKPOINT && !path_exists(recorded))))
        source->base_folder = base->where;
    source->resumed = resumed;
    take_checkpoint(source, source->config, resumed);
}

bool source_fits_under(const ModelConfig *model, const ModelConfig *saved) {
    ModelConfig given = *model;
    if (saved->lora.rank || saved->grown_from == given.vocabulary)
        given.vocabulary = saved->vocabulary;
    if (saved->lora.rank)
        given.tied = saved->tied;
    return model_config_same_shape(saved, &given);
}

static Status open_model(const char *name, const Names *changes, ModelSource *source) {
    WholeModel *base = &source->base;
    TRY(whole_model_open(name, changes, base));
    source->kind = base->kind;
    source->where = base->where;
    source->file_config = json_incref(base->file_config);
    if (!checkpoint_is_partial(&base->checkpoint)) {
        take(source, &base->config, &base->table);
        return OK;
    }
    source->partial = base->checkpoint;
    base->checkpoint = (Checkpoint){0};
    take_partial(source, &base->config);
    whole_model_close(base);
    return OK;
}

static Status add_peft(ModelSource *source, const char *folder) {
    TRY(peft_open(folder, &source->config, &source->peft));
    take(source, &source->peft.config, &source->base.table);
    for (int i = 0; i < source->table.count; i++) {
        Tensor *tensor = &source->table.tensors[i];
        const Tensor *theirs = &source->peft.table.tensors[i];
        if (theirs->storage == STORAGE_OWN || tensor->storage == STORAGE_OWN)
            tensor->storage = theirs->storage;
        tensor->with_adapter = theirs->with_adapter;
    }
    return OK;
}

/* Whether its config.json is another than the one that the checkpoint's run began from. */
static bool base_was_edited(const ModelSource *source) {
    const json_t *then = json_object_get(source->partial.manifest, SOURCE_CONFIG_KEY);
    return source->base.file_config && then && !json_equal(source->base.file_config, then);
}

static Status add_checkpoint(ModelSource *source, const char *folder, const Names *changes) {
    ModelConfig config;
    TRY(checkpoint_open_newest(folder, &source->partial));
    if (!checkpoint_is_partial(&source->partial))
        return fail(ERROR_INPUT, "%s is a whole model, not an adapter; give it as --model", folder);
    if (source->kind == SOURCE_FRESH && base_model_path(checkpoint_base(&source->partial)))
        return fail(ERROR_INPUT, "%s gives fresh weights, so it is not the base model of %s",
                    source->where.text, folder);
    TRY(checkpoint_config_with_changes(&source->partial, changes, &config));
    if (base_was_edited(source) && source_fits_under(&source->base.config, &source->partial.config))
        config = source->base.config;
    if (source->kind != SOURCE_FRESH)
        source->base_folder = source->base.where;
    take_partial(source, &config);
    return OK;
}

static Status add_adapter(ModelSource *source, const char *name, const Names *changes) {
    Path folder;
    if (source_has_overlay(source))
        return fail(ERROR_INPUT,
                    "%s lies over a base model itself, so it cannot take the adapter %s; export it "
                    "as a whole model first",
                    source->where.text, name);
    TRY(whole_model_locate(name, &folder));
    if (!path_is_folder(folder.text))
        return fail(ERROR_INPUT,
                    "--adapter %s is not a folder; give a PEFT folder, or a run of LoRA", name);
    if (path_exists(path_join(folder.text, ADAPTER_CONFIG_NAME).text))
        return add_peft(source, folder.text);
    return error_context(add_checkpoint(source, folder.text, changes),
                         "--adapter %s has no " ADAPTER_CONFIG_NAME, name);
}

static Status open_peft(const char *folder, const Names *changes, ModelSource *source) {
    Path base;
    Status status = peft_base_name(folder, &base);
    if (status == OK)
        status = open_model(base.text, changes, source);
    TRY(error_context(status,
                      "%s is an adapter; give its base as the model, with --adapter %s. Its base",
                      folder, shell_quoted(folder).text));
    TRY(add_adapter(source, folder, changes));
    source->where = path_format("%s", folder);
    return OK;
}

Status source_open_adapted(const char *name, const char *adapter, const Names *changes,
                           ModelSource *source) {
    Path folder;
    *source = (ModelSource){0};
    if (whole_model_locate(name, &folder) == OK && peft_is_folder(folder.text))
        TRY(open_peft(folder.text, changes, source));
    else
        TRY(open_model(name, changes, source));
    return adapter ? add_adapter(source, adapter, changes) : OK;
}

Status source_open(const char *name, const Names *changes, ModelSource *source) {
    return source_open_adapted(name, NULL, changes, source);
}

const Checkpoint *source_checkpoint(const ModelSource *source) {
    return source->partial.manifest ? &source->partial : &source->base.checkpoint;
}

bool source_is_untrained(const ModelSource *source) {
    const Checkpoint *checkpoint = source_checkpoint(source);
    int64_t skipped = json_integer_value(json_object_get(checkpoint->manifest, "skipped_steps"));
    return skipped > 0 && skipped == checkpoint->step && !source->peft.table.count;
}

const char *source_base_folder(const ModelSource *source) {
    if (source->base_folder.text[0])
        return source->base_folder.text;
    if (source->base_record)
        return base_model_path(source->base_record);
    return source->base.kind == SOURCE_FRESH ? NULL : source->base.where.text;
}

void source_forget_places(ModelSource *source) {
    for (int i = 0; source->places && i < source->table.count; i++)
        free(source->places[i].mean);
    free(source->places);
    source->places = NULL;
}

void source_close_weights(ModelSource *source) {
    source_forget_places(source);
    source->resumed = NULL;
    whole_model_close_weights(&source->base);
    peft_close(&source->peft);
    checkpoint_close(&source->partial);
}

void source_close(ModelSource *source) {
    source_close_weights(source);
    whole_model_close(&source->base);
    tensor_table_free(&source->table);
    json_decref(source->file_config);
    json_decref(source->base_record);
    source->file_config = source->base_record = NULL;
}

/* An adapter's tokenizer takes the place of the base's, whose settings for generation stay unless
 * it has its own. */
static Status take_adapters_tokenizer(const char *folder, TokenizerFiles *files) {
    TokenizerFiles own = {0};
    Status status = tokenizer_files_read(folder, &own);
    if (status == OK && tokenizer_files_have_vocabulary(&own)) {
        if (own.data[FILE_GENERATION_CONFIG])
            tokenizer_files_take(files, &own);
        else
            tokenizer_files_replace(files, &own);
    }
    tokenizer_files_free(&own);
    return status;
}

Status source_tokenizer(const ModelSource *source, SavedTokenizer *saved) {
    if (source->kind == SOURCE_CHECKPOINT) {
        TRY(saved_tokenizer_from_checkpoint(source_checkpoint(source), saved));
    } else {
        *saved = (SavedTokenizer){.source_config = json_deep_copy(source->file_config)};
        if (source->kind == SOURCE_HUGGING_FACE)
            TRY(tokenizer_files_read(source->base.where.text, &saved->files));
        if (vocab_txt_convert(&saved->files) != OK)
            log_warning("the model's tokenizer is not used: %s", error_message());
    }
    if (source->peft.table.count)
        TRY(take_adapters_tokenizer(source->peft.folder.text, &saved->files));
    saved->files.class_is_overruled = class_is_overruled(source->config.family->name);
    return OK;
}
