#include "checkpoint/source.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/hf/hub.h"
#include "checkpoint/sharded/catalog.h"
#include "models/config/changes.h"
#include "models/config/config_json.h"
#include "models/config/presets.h"
#include "models/units/decoder.h"

/* Releases `json`. */
static Status configure(ModelSource *source, json_t *json, const Names *changes, const char *from) {
    Status status = model_config_with_changes(json, changes, &source->config);
    json_decref(json);
    return error_context(status, "%s", from);
}

static Status open_config(ModelSource *source, const char *path, const Names *changes) {
    TRY(json_read(path, &source->file_config));
    return configure(source, json_deep_copy(source->file_config), changes, path);
}

static Status open_checkpoint(ModelSource *source) {
    source->kind = SOURCE_CHECKPOINT;
    checkpoint_close(&source->checkpoint);
    TRY(checkpoint_open(source->where.text, &source->checkpoint));
    source->config = source->checkpoint.config;
    return OK;
}

/* A running job may delete the newest between the listing and the opening, for a newer one. */
static Status open_newest(ModelSource *source, const char *run) {
    for (;;) {
        Catalog catalog;
        TRY(catalog_list(catalog_of(run).text, &catalog));
        if (catalog.count == 0) {
            TRY(foreign_check_folder(run));
            return fail(ERROR_INPUT, "%s has neither a config.json nor a checkpoint", run);
        }
        source->where = catalog_path(catalog_of(run).text, catalog.steps[0]);
        free(catalog.steps);
        Status status = open_checkpoint(source);
        if (status == OK || path_exists(source->where.text))
            return status;
    }
}

static Status open_saved(ModelSource *source, const char *folder, const Names *changes) {
    TRY(is_checkpoint(folder) ? open_checkpoint(source) : open_newest(source, folder));
    TRY(configure(source, model_config_to_json(&source->config), changes, source->where.text));
    if (!model_config_same_shape(&source->config, &source->checkpoint.config))
        return fail(ERROR_INPUT,
                    "%s has weights, so --model-set cannot change its shape; for fresh weights "
                    "give a preset or a config.json",
                    source->where.text);
    return OK;
}

static Status open_folder(ModelSource *source, const Names *changes) {
    Path folder = source->where, config = path_join(folder.text, "config.json");
    if (is_checkpoint(folder.text) || !path_exists(config.text) ||
        path_exists(path_join(folder.text, "metrics.jsonl").text))
        return open_saved(source, folder.text, changes);
    source->kind = SOURCE_HUGGING_FACE;
    return open_config(source, config.text, changes);
}

static Status find(const char *name, const Names *changes, ModelSource *source) {
    json_t *preset = model_preset(name);
    if (preset) {
        if (path_exists(name))
            log_warning("%s is taken as the preset; for the file or folder, write ./%s", name,
                        name);
        return configure(source, preset, changes, name);
    }
    if (!path_exists(name) && hub_is_name(name) && !path_has_suffix(name, ".json")) {
        TRY(hub_find(name, &source->where));
        snprintf(source->hub_name, sizeof source->hub_name, "%s", name);
    }
    if (!path_exists(source->where.text))
        return fail(ERROR_INPUT, "%s is not a file, a folder or a preset (%s)", name,
                    model_preset_names().text);
    if (path_is_folder(source->where.text))
        return open_folder(source, changes);
    TRY(foreign_check_file(name));
    return open_config(source, name, changes);
}

bool source_exists(const char *name) {
    Path folder;
    json_t *preset = model_preset(name);
    bool exists = preset || path_exists(name) || hub_find(name, &folder) == OK;
    json_decref(preset);
    return exists;
}

/* The cache holds only the files that were asked for, so a model there is often incomplete. */
static Status suggest_download(const ModelSource *source, Status status) {
    if (status == ERROR_INPUT && source->hub_name[0])
        error_context(status, "%s (if files are missing, get them with: hf download %s)",
                      source->hub_name, source->hub_name);
    return status;
}

Status source_open(const char *name, const Names *changes, ModelSource *source) {
    *source = (ModelSource){.where = path_format("%s", name)};
    Status status = find(name, changes, source);
    TRY(source->kind == SOURCE_HUGGING_FACE ? status : suggest_download(source, status));
    model_tensors(&source->config, &source->table);
    return OK;
}

bool source_is_untrained(const ModelSource *source) {
    int64_t skipped =
        json_integer_value(json_object_get(source->checkpoint.manifest, "skipped_steps"));
    return skipped > 0 && skipped == source->checkpoint.step;
}

Status source_open_weights(ModelSource *source, int threads) {
    switch (source->kind) {
    case SOURCE_HUGGING_FACE:
        return suggest_download(source, import_open(source->where.text, &source->config,
                                                    &source->table, &source->import));
    case SOURCE_CHECKPOINT: return checkpoint_index(&source->checkpoint, threads);
    default: return OK;
    }
}

Status source_fingerprint(ModelSource *source, uint64_t *fingerprint) {
    enum { PLACES = 3, VALUES = 256 };
    *fingerprint = 0;
    if (source->kind == SOURCE_CHECKPOINT) { /* its shards' checksums are quicker still */
        char *text = json_dumps(json_object_get(source->checkpoint.manifest, "files"), 0);
        *fingerprint = XXH3_64bits(text, text ? strlen(text) : 0);
        free(text);
    }
    for (int i = 0; source->kind == SOURCE_HUGGING_FACE && i < source->table.count * PLACES; i++) {
        const Tensor *tensor = &source->table.tensors[i / PLACES];
        float values[VALUES];
        int64_t size = tensor->rows * tensor->columns, count = min64(size, VALUES);
        Region region = {.box = {.rows = tensor->rows, .columns = tensor->columns},
                         .first = (size - count) * (i % PLACES) / (PLACES - 1),
                         .count = count};
        TRY(import_read(&source->import, i / PLACES, &region, values));
        *fingerprint = XXH3_64bits_withSeed(values, (size_t)count * sizeof *values, *fingerprint);
    }
    return OK;
}

void source_close_weights(ModelSource *source) {
    import_close(&source->import);
    checkpoint_close(&source->checkpoint);
}

void source_close(ModelSource *source) {
    source_close_weights(source);
    tensor_table_free(&source->table);
    json_decref(source->file_config);
    source->file_config = NULL;
}

Status source_read(void *context, int thread, int tensor, const char *slot, const Region *region,
                   float *values) {
    ModelSource *source = context;
    switch (source->kind) {
    case SOURCE_HUGGING_FACE: return import_read(&source->import, tensor, region, values);
    case SOURCE_CHECKPOINT:
        return checkpoint_read(&source->checkpoint, thread, tensor, slot, region, values);
    default:
        tensor_initialise(&source->table.tensors[tensor], source->seed, region, values);
        return OK;
    }
}

Status source_tokenizer(const ModelSource *source, SavedTokenizer *saved) {
    if (source->kind == SOURCE_CHECKPOINT)
        return saved_tokenizer_from_checkpoint(&source->checkpoint, saved);
    *saved = (SavedTokenizer){.source_config = json_deep_copy(source->file_config)};
    return source->kind == SOURCE_HUGGING_FACE
               ? tokenizer_files_read(source->where.text, &saved->files)
               : OK;
}

Status source_export(ModelSource *source, const ExportRequest *request) {
    TRY(source_open_weights(source, 1));
    SavedTokenizer tokenizer;
    Status status = source_tokenizer(source, &tokenizer);
    if (status == OK)
        status = export_model(&(ExportedModel){.name = source->where.text,
                                               .config = &source->config,
                                               .table = &source->table,
                                               .tokenizer = &tokenizer,
                                               .read = source_read,
                                               .context = source},
                              request);
    saved_tokenizer_free(&tokenizer);
    return status;
}
