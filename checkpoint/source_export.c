#include "checkpoint/source_export.h"

#include "checkpoint/peft/merge.h"
#include "checkpoint/peft/peft_export.h"
#include "checkpoint/source_weights.h"

Status source_spare_base(const ModelSource *source, const char *target) {
    const char *base = source_base_folder(source);
    if (base && path_is_same(base, target))
        return fail(ERROR_INPUT,
                    "%s is the base model, without which what was trained on it cannot be used; "
                    "export to another folder",
                    target);
    return OK;
}

Status source_spare_adapter(const ModelSource *source, const char *target) {
    if (source->peft.table.count && path_is_same(source->peft.folder.text, target))
        return fail(
            ERROR_INPUT,
            "%s is the adapter, which a merged model would replace; export to another folder",
            target);
    return OK;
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

Status source_export(ModelSource *source, const ExportRequest *request) {
    if (source->base_record || source->config.lora.rank)
        TRY(source_spare_base(source, request->target));
    if (request->format == EXPORT_MODEL)
        TRY(source_spare_adapter(source, request->target));
    TRY(open_weights(source, request->format));
    Path absolute;
    SavedTokenizer tokenizer;
    ExportedModel model = {.name = source->where.text,
                           .base = base_name(source, &absolute),
                           .config = &source->config,
                           .table = &source->table,
                           .tokenizer = &tokenizer,
                           .read = source_read,
                           .context = source};
    Status status = source_tokenizer(source, &tokenizer);
    if (status == OK)
        status = request->format == EXPORT_ADAPTER ? peft_export(&model, request)
                 : source->config.lora.rank        ? merge_export(&model, request)
                                                   : export_model(&model, request);
    saved_tokenizer_free(&tokenizer);
    return status;
}
