#include "checkpoint/hf/export.h"

#include "base/log.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/export_packing.h"
#include "checkpoint/hf/export_target.h"
#include "checkpoint/hf/export_weights.h"

/* The stripe and two chunks, and room for the tokenizer's files, the manifest and a compressor. */
int64_t export_bytes(void) {
    return 4 * ((int64_t)EXPORT_STRIPE + 2 * (int64_t)EXPORT_CHUNK) + 46 * MIB;
}

int64_t export_max_bytes(const TensorTable *table) {
    return tensor_table_parameters(table) * (dtype_size(DTYPE_F32) + 1) + GIB;
}

Status export_tokenizer(const ExportedModel *model, ExportWriter *writer) {
    NamedFile file;
    const TokenizerFiles *files = &model->tokenizer->files;
    for (int cursor = 0; tokenizer_files_next(files, &cursor, &file);)
        TRY(export_writer_put(writer, file.name, file.data, file.bytes));
    if (!tokenizer_files_have_vocabulary(files))
        log_warning("the export has no tokenizer, because neither the model nor its data had one; "
                    "copy the tokenizer's files into it");
    return OK;
}

static Status write_and_publish(ExportContents write, const ExportedModel *model,
                                const ExportRequest *request) {
    Status status;
    ExportWriter writer = {0};
    TRY(export_target_check(request->target, request->claim ? request->claim->made : NULL));
    TRY_OR_DONE(export_writer_open(request->target, &writer));
    if (request->claim && request->claim->like)
        TRY_OR_DONE(export_writer_imitate(&writer, request->claim->like));
    int64_t most = export_max_bytes(model->table);
    for (int i = 0; model->carried && i < model->carried->count; i++)
        most += model->carried->tensors[i].bytes;
    file_expect(&writer.file, most); /* if it is an archive */
    TRY_OR_DONE(write(model, request, &writer));
    TRY_OR_DONE(export_writer_finish(&writer));
    status = export_target_publish(model, request, &writer);
done:
    export_writer_close(&writer);
    return status;
}

Status export_files(ExportContents write, const ExportedModel *model,
                    const ExportRequest *request) {
    Status status;
    int tries = 0;
    do
        status = write_and_publish(write, model, request);
    while (remote_write_again(&status, &tries));
    return status;
}

static Status write_model(const ExportedModel *model, const ExportRequest *request,
                          ExportWriter *writer) {
    json_t *config = NULL;
    Status status = export_config(model->config, model->tokenizer, request->dtype, &config);
    if (status == OK && model->packed)
        json_object_set_new(config, QUANTIZATION_KEY, export_packed_config(model));
    if (status == OK)
        status = export_writer_put_json(writer, CONFIG_NAME, json_incref(config));
    json_decref(config);
    TRY(status);
    TRY(export_tokenizer(model, writer));
    return export_weights(model, request, writer);
}

Status export_model(const ExportedModel *model, const ExportRequest *request) {
    TRY(export_files(write_model, model, request));
    log_info("exported %s to %s: %s parameters in %s%s", model->name, request->target,
             figure_count((double)tensor_table_parameters(model->table)).text,
             dtype_name(request->dtype),
             model->packed ? path_format(", with the blocks' matrices packed in %d bits",
                                         model->packed->scheme.bits)
                                 .text
                           : "");
    return OK;
}
