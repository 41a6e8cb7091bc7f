#include "checkpoint/whole_model.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/output/draft.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/hf/hf_layout.h"
#include "checkpoint/hf/hub.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/compressed_reader.h"
#include "checkpoint/sharded/saved_tokenizer.h"
#include "models/config/changes.h"
#include "models/config/config_json.h"
#include "models/config/encoder_config.h"
#include "models/config/family.h"
#include "models/config/presets.h"
#include "models/config/wrapper.h"
#include "models/units/decoder.h"

/* A folder is the same model to every command, and to each run that names it as its base. */
enum { LACKING_HEAD_SEED = 0 };

/* `source` is the config.json that the weights came with, or NULL. Releases `json`. */
static Status configure(json_t *json, const json_t *source, const Names *changes, const char *from,
                        ModelConfig *config) {
    Status status = model_config_with_changes(json, changes, config);
    json_decref(json);
    return error_context(status == OK ? wrapper_check(source, config) : status, "%s", from);
}

/* A plan needs no weights, and without them goes by the config.json alone. `json` is replaced. */
static void follow_heads(const char *folder, json_t **json) {
    const Family *family;
    bool found;
    if (family_of(*json, &family) != OK || !family->names->encoder.next_sentence ||
        import_find(folder, path_format("%s.weight", family->names->encoder.next_sentence).text,
                    &found) != OK)
        return;
    json_t *copy = json_copy(*json);
    encoder_config_follow_weights(family, found, copy);
    json_decref(*json);
    *json = copy;
}

/* Fresh weights have no towers, so a wrapper's config.json alone stands for its text model. */
static Status open_config(WholeModel *model, const char *path, const Names *changes,
                          Quantization *quantization) {
    json_t *text;
    TRY(json_read(path, &model->file_config));
    TRY(error_context(quantization_take(model->file_config, quantization), "%s", path));
    TRY(error_context(wrapper_text_config(model->file_config, &text), "%s", path));
    if (model->kind == SOURCE_FRESH) {
        json_decref(model->file_config);
        model->file_config = json_deep_copy(text);
    } else {
        follow_heads(model->where.text, &text);
    }
    TRY(configure(text, model->file_config, changes, path, &model->config));
    if (model->kind != SOURCE_FRESH)
        model->config.compression.activation_bits = quantization->packed.activation_bits;
    return OK;
}

/* A running job may delete the newest between the listing and the opening, for a newer one. */
Status checkpoint_open_newest(const char *folder, Checkpoint *checkpoint) {
    if (is_checkpoint(folder))
        return checkpoint_open(folder, checkpoint);
    for (;;) {
        Catalog catalog;
        TRY(catalog_list(catalog_of(folder).text, &catalog));
        if (catalog.count == 0) {
            TRY(foreign_check_folder(folder));
            return fail(ERROR_INPUT, "%s has neither a config.json nor a checkpoint", folder);
        }
        Path newest = catalog_path(catalog_of(folder).text, catalog.steps[0]);
        free(catalog.steps);
        checkpoint_close(checkpoint);
        Status status = checkpoint_open(newest.text, checkpoint);
        if (status == OK || path_exists(newest.text))
            return status;
    }
}

Status checkpoint_config_with_changes(const Checkpoint *checkpoint, const Names *changes,
                                      ModelConfig *config) {
    const char *folder = checkpoint->folder.text;
    TRY(configure(model_config_to_json(&checkpoint->config),
                  json_object_get(checkpoint->manifest, SOURCE_CONFIG_KEY), changes, folder,
                  config));
    if (!model_config_same_shape(config, &checkpoint->config))
        return fail(ERROR_INPUT,
                    "%s has weights, so --model-set cannot change its shape; for fresh weights "
                    "give a preset or a config.json",
                    folder);
    config->compression.activation_bits = checkpoint->compressed.compression.activation_bits;
    return OK;
}

static Status open_folder(WholeModel *model, const Names *changes, Quantization *quantization) {
    Path folder = model->where, config = path_join(folder.text, "config.json");
    TRY(draft_check_whole(folder.text));
    if (!is_checkpoint(folder.text) && path_exists(config.text) &&
        !path_exists(path_join(folder.text, "metrics.jsonl").text)) {
        model->kind = SOURCE_HUGGING_FACE;
        return open_config(model, config.text, changes, quantization);
    }
    model->kind = SOURCE_CHECKPOINT;
    TRY(checkpoint_open_newest(folder.text, &model->checkpoint));
    model->where = model->checkpoint.folder;
    return checkpoint_config_with_changes(&model->checkpoint, changes, &model->config);
}

Status whole_model_locate(const char *name, Path *where) {
    TRY(catalog_follow(name, where));
    return hub_is_name(name) && !path_exists(where->text) && !path_has_suffix(name, ".json")
               ? hub_find(name, where)
               : OK;
}

static Status refuse_unknown(const char *name) {
    Path like = model_presets_like(name);
    return fail(ERROR_INPUT, "%.2000s is not a file, a folder or a preset (%s%s)", name,
                like.text[0] ? "such as " : "",
                like.text[0] ? like.text : model_preset_names().text);
}

static Status find(const char *name, const Names *changes, WholeModel *model,
                   Quantization *quantization) {
    json_t *preset = model_preset(name);
    if (preset) {
        if (path_exists(name))
            log_warning("%s is taken as the preset; for the file or folder, write ./%s", name,
                        name);
        return configure(preset, NULL, changes, name, &model->config);
    }
    TRY(whole_model_locate(name, &model->where));
    if (strcmp(name, model->where.text) != 0 && !path_is_url(model->where.text))
        snprintf(model->hub_name, sizeof model->hub_name, "%s", name);
    if (!path_exists(model->where.text))
        return refuse_unknown(name);
    if (path_is_folder(model->where.text))
        return open_folder(model, changes, quantization);
    TRY(foreign_check_file(name));
    return open_config(model, name, changes, quantization);
}

/* The cache holds only the files that were asked for, so a model there is often incomplete. */
static Status suggest_download(const WholeModel *model, Status status) {
    if (status == ERROR_INPUT && model->hub_name[0])
        error_context(status, "%s (if files are missing, get them with: hf download %s)",
                      model->hub_name, model->hub_name);
    return status;
}

static void list_tensors(WholeModel *model) {
    model_tensors(&model->config, &model->table);
    for (int i = 0; i < model->table.count; i++)
        model->table.tensors[i].storage = STORAGE_BASE;
}

/* Blocks of another size than ours would be rounded a second time. */
static bool is_in_our_nf4(const StoredTensor *stored) {
    const Quantized *quantized = stored->quantized;
    return quantized && quantized->format == QUANTIZED_NF4 &&
           quantized->nf4.block_size == NF4_BLOCK;
}

/* So would those of a stack's slices, unless each ends with a block. */
static bool files_have_nf4(const Tensor *tensor, const StoredTensor *stored) {
    if (!stored->slices)
        return is_in_our_nf4(stored);
    for (int slice = 0; slice < hf_slices(tensor); slice++)
        if (!is_in_our_nf4(&stored->slices[slice]))
            return false;
    return tensor->in_hf.run * tensor->columns % NF4_BLOCK == 0;
}

/* The files may leave some matrices unquantised. A plan needs no files, and without them takes all
 * to be quantised. */
static void mark_quantized(WholeModel *model) {
    bool listed = model->kind == SOURCE_HUGGING_FACE && whole_model_open_weights(model, 1) == OK;
    for (int i = 0; i < model->table.count; i++) {
        Tensor *tensor = &model->table.tensors[i];
        if (is_block_matrix(&model->table, tensor) && tensor_fits_nf4(tensor) &&
            (!listed || files_have_nf4(tensor, &model->import.tensors[i])))
            tensor->storage = STORAGE_NF4;
    }
    import_close(&model->import);
}

Status whole_model_open(const char *name, const Names *changes, WholeModel *model) {
    *model = (WholeModel){.where = path_format("%s", name)};
    Quantization quantization = {0};
    Status status = find(name, changes, model, &quantization);
    TRY(model->kind == SOURCE_HUGGING_FACE ? status : suggest_download(model, status));
    list_tensors(model);
    if (quantization.format == QUANTIZED_NF4)
        mark_quantized(model);
    return OK;
}

Status whole_model_open_as(const char *folder, const json_t *config, WholeModel *model) {
    *model = (WholeModel){.kind = !folder                 ? SOURCE_FRESH
                                  : is_checkpoint(folder) ? SOURCE_CHECKPOINT
                                                          : SOURCE_HUGGING_FACE,
                          .where = path_format("%s", folder ? folder : "fresh weights")};
    TRY(model_config_from_json(config, &model->config));
    list_tensors(model);
    if (model->kind != SOURCE_CHECKPOINT)
        return OK;
    const Checkpoint *checkpoint = &model->checkpoint;
    TRY(checkpoint_open(folder, &model->checkpoint));
    if (checkpoint_is_partial(checkpoint) ||
        !model_config_same_shape(&model->config, &checkpoint->config))
        return fail(ERROR_INPUT, "%s has other tensors", folder);
    return OK;
}

Status whole_model_open_weights(WholeModel *model, int threads) {
    switch (model->kind) {
    case SOURCE_HUGGING_FACE:
        import_close(&model->import);
        return suggest_download(
            model, import_open(model->where.text, &model->config, &model->table, &model->import));
    case SOURCE_CHECKPOINT: return checkpoint_index(&model->checkpoint, threads);
    default: return OK;
    }
}

Path whole_model_lacking(const WholeModel *model) {
    Path names = {""};
    for (int i = 0; model->import.tensors && i < model->table.count; i++)
        if (import_lacks(&model->import, i))
            names = path_format("%s%s%s", names.text, names.text[0] ? ", " : "",
                                model->table.tensors[i].name);
    return names;
}

void whole_model_log_heads(const WholeModel *model) {
    const Import *import = &model->import;
    if (!import->tensors || !model_is_encoder(&model->config))
        return;
    Path fresh = whole_model_lacking(model), carried = {""};
    for (int i = 0; i < import->carried.count; i++)
        carried =
            path_format("%s%s%s", carried.text, i ? ", " : "", import->carried.tensors[i].name);
    if (fresh.text[0])
        log_warning("newly initialised, because the weights lack them: %s", fresh.text);
    if (carried.text[0])
        log_info("not part of %s, and carried to exports unchanged: %s",
                 model_architecture(&model->config), carried.text);
}

Status whole_model_read(WholeModel *model, int thread, int tensor, const Region *region,
                        float *values) {
    switch (model->kind) {
    case SOURCE_HUGGING_FACE:
        if (!import_lacks(&model->import, tensor))
            return import_read(&model->import, tensor, region, values);
        tensor_initialise(&model->table.tensors[tensor], LACKING_HEAD_SEED, region, values);
        return OK;
    case SOURCE_CHECKPOINT:
        return checkpoint_read_compressed(&model->checkpoint, thread, tensor, region, values);
    default:
        tensor_initialise(&model->table.tensors[tensor], model->seed, region, values);
        return OK;
    }
}

void whole_model_close_weights(WholeModel *model) {
    import_close(&model->import);
    checkpoint_close(&model->checkpoint);
}

void whole_model_close(WholeModel *model) {
    whole_model_close_weights(model);
    tensor_table_free(&model->table);
    json_decref(model->file_config);
    *model = (WholeModel){0};
}
