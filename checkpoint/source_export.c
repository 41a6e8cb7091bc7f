#include "checkpoint/source_export.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/output/place.h"
#include "checkpoint/hf/export_packing.h"
#include "checkpoint/peft/merge.h"
#include "checkpoint/peft/peft_export.h"
#include "checkpoint/sharded/compressed_reader.h"
#include "checkpoint/source_weights.h"

static Status spare(const char *target, const char *input, const char *role) {
    if (input && place_holds(target, input))
        return fail(ERROR_INPUT,
                    "%s is %s, or holds its files, and no export replaces what it is made from; "
                    "export to another folder",
                    target, role);
    return OK;
}

/* Retention deletes a checkpoint's folder with all that it holds. */
static Status spare_checkpoints(const Checkpoint *checkpoint, const char *target) {
    if (!checkpoint->manifest)
        return OK;
    Path folder = path_parent(path_absolute(checkpoint->folder.text).text);
    for (Path at = path_absolute(target); !path_is_root(at.text); at = path_parent(at.text))
        if (path_is_same(at.text, checkpoint->folder.text) ||
            (strcmp(path_parent(at.text).text, folder.text) == 0 &&
             strncmp(path_name(at.text).text, "step-", 5) == 0))
            return fail(ERROR_INPUT, "%s is in the place of a checkpoint; export to another folder",
                        target);
    return OK;
}

Status source_spare(const ModelSource *source, const char *target) {
    const WholeModel *base = &source->base;
    TRY(spare(target, source_base_folder(source), "the base model"));
    TRY(spare(target, base->file_config ? base->where.text : NULL, "the base model"));
    TRY(spare(target, source->peft.table.count ? source->peft.folder.text : NULL, "the adapter"));
    return spare_checkpoints(source_checkpoint(source), target);
}

/* A run that has trained every tensor no longer needs what it began from, but the user may. */
static Status spare_origin(const ModelSource *source, const char *target) {
    static const char *const inputs[][2] = {{"model", "the base model"},
                                            {"adapter", "the adapter"}};
    const json_t *manifest = source_checkpoint(source)->manifest,
                 *settings = json_object_get(manifest, "settings");
    for (int i = 0; i < COUNT_OF(inputs) && json_is_true(json_object_get(manifest, "from_weights"));
         i++) {
        const char *name = json_bytes_value(json_object_get(settings, inputs[i][0]));
        Path where;
        if (name && whole_model_locate(name, &where) == OK)
            TRY(spare(target, where.text, inputs[i][1]));
    }
    return OK;
}

/* A roll-back or a reset begins a new line, and so does a copy of the run. */
static uint64_t line_of(const ModelSource *source) {
    const Checkpoint *checkpoint = source_checkpoint(source);
    if (!checkpoint->manifest || source->peft.table.count)
        return 0;
    json_t *facts =
        json_pack("[O?, O?, o]", json_object_get(checkpoint->manifest, "run_id"),
                  json_object_get(checkpoint->manifest, "branches"),
                  json_text(path_parent(path_absolute(checkpoint->folder.text).text).text));
    char *text = json_print(facts);
    uint64_t line = XXH3_64bits(text, strlen(text));
    free(text);
    json_decref(facts);
    return line;
}

static const char *base_name(const ModelSource *source, Path *absolute) {
    const WholeModel *base = &source->base;
    if (source->base_record)
        return base_model_name(source->base_record);
    *absolute = path_absolute(base->where.text);
    return base->kind == SOURCE_FRESH ? NULL : base->hub_name[0] ? base->hub_name : absolute->text;
}

/* An adapter is exported even where its base is gone, unless the user has said where that is. */
static Status open_weights(ModelSource *source, ExportFormat format) {
    if (format == EXPORT_ADAPTER && !source->config.lora.rank)
        return fail(ERROR_INPUT, "%s has no adapter; train with --lora-rank, or export the model",
                    source->where.text);
    bool alone = format == EXPORT_ADAPTER && source->partial.manifest &&
                 !source->base_folder.text[0] && !peft_export_needs_base(&source->table);
    return alone ? source_open_own_weights(source, 1) : source_open_weights(source, ONE_READER);
}

SavedCompression source_compressed_weights(const ModelSource *source) {
    const SavedCompression *saved = &source_checkpoint(source)->compressed;
    return compression_changes_weights(&saved->compression) && !source->peft.table.count
               ? *saved
               : (SavedCompression){0};
}

bool source_awaits_compression(const ModelSource *source) {
    const Checkpoint *checkpoint = source_checkpoint(source);
    return json_present(checkpoint->manifest, COMPRESSION_KEY) &&
           !compression_is_any(&checkpoint->compressed.compression);
}

static Status check_packable(const ModelSource *source) {
    const Compression compression = source_compressed_weights(source).compression;
    if (source->config.lora.rank)
        return fail(ERROR_INPUT, "merging its adapter gives weights that are not quantised");
    if (source_awaits_compression(source))
        return fail(ERROR_INPUT,
                    "it is from before --compress-from, when its weights were not yet quantised");
    if (source->kind != SOURCE_CHECKPOINT)
        return fail(ERROR_INPUT, "only a run or a checkpoint has the masters that codes are made "
                                 "from; train with --quantize-weights 4 or 8");
    return export_check_packable(&source->config, &source->table, &compression);
}

/* Of the ways in which an export is another model than `eval` measures. A packed value is rounded
 * to its scale's type, so there even a wider one changes it. */
static void warn_of_differences(const ModelSource *source, const ExportRequest *request) {
    const SavedCompression saved = source_compressed_weights(source);
    const bool packed = request->format == EXPORT_PACKED;
    const int activation_bits = source->config.compression.activation_bits;
    if (source_awaits_compression(source))
        log_warning("%s is from before --compress-from, so the export is not compressed",
                    source->where.text);
    if (activation_bits && !packed)
        log_warning("%s rounds its activations to %d bits, which only a packed export can say; "
                    "this one will run without that",
                    source->where.text, activation_bits);
    if (compression_changes_weights(&saved.compression) && request->dtype != saved.dtype &&
        (packed || request->dtype != DTYPE_F32))
        log_warning("%s was compressed in %s, so an export in %s does not hold exactly the values "
                    "that it used",
                    source->where.text, dtype_name(saved.dtype), dtype_name(request->dtype));
    const PackedScheme scheme = export_packed_scheme(&saved.compression);
    if (packed && !export_packed_suits_vllm(&scheme))
        log_warning("transformers runs this export, but vLLM takes integer activations only in 8 "
                    "bits, with 8-bit weights that have a scale for each row");
}

Status source_export(ModelSource *source, const ExportRequest *request) {
    TRY(source_spare(source, request->target));
    if (!request->claim)
        TRY(spare_origin(source, request->target));
    if (request->format == EXPORT_ADAPTER && source_cuts_base(source))
        return fail(ERROR_INPUT,
                    "the adapter of %s lies on some of its base model's layers (--keep-layers), "
                    "which a PEFT folder cannot say; export the model instead",
                    source->where.text);
    if (request->format == EXPORT_PACKED)
        TRY(error_context(check_packable(source), "%s cannot be packed", source->where.text));
    TRY(open_weights(source, request->format));
    const PackedWeights packed = {
        .scheme = export_packed_scheme(&source->base.checkpoint.compressed.compression),
        .read_codes = checkpoint_read_codes,
        .read_scales = checkpoint_read_scales,
        .context = &source->base.checkpoint};
    Path absolute;
    SavedTokenizer tokenizer;
    SavedCarried carried = {0};
    ExportedModel model = {.name = source->where.text,
                           .base = base_name(source, &absolute),
                           .config = &source->config,
                           .table = &source->table,
                           .tokenizer = &tokenizer,
                           .read = source_read,
                           .context = source,
                           .line = line_of(source),
                           .step = source_checkpoint(source)->step,
                           .packed = request->format == EXPORT_PACKED ? &packed : NULL};
    Status status = source_tokenizer(source, &tokenizer);
    if (status == OK && request->format != EXPORT_ADAPTER)
        status = source_carried(source, &carried, &model.carried);
    if (status == OK)
        status = request->format == EXPORT_ADAPTER ? peft_export(&model, request)
                 : source->config.lora.rank        ? merge_export(&model, request)
                                                   : export_model(&model, request);
    if (status == OK)
        warn_of_differences(source, request);
    saved_carried_close(&carried);
    saved_tokenizer_free(&tokenizer);
    return status;
}
