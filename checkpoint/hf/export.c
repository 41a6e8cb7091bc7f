#include "checkpoint/hf/export.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/export_weights.h"
#include "checkpoint/hf/safetensors.h"

enum { MAX_CONFIG_BYTES = 1 << 22 };

/* The stripe and two chunks, and room for the tokenizer's files, the manifest and a compressor. */
int64_t export_bytes(void) {
    return 4 * ((int64_t)EXPORT_STRIPE + 2 * (int64_t)EXPORT_CHUNK) + 46 * MIB;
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

Status export_files(ExportContents write, const ExportedModel *model,
                    const ExportRequest *request) {
    Status status;
    ExportWriter writer = {0};
    TRY_OR_DONE(export_check_target(request->target));
    TRY_OR_DONE(export_writer_open(request->target, &writer));
    TRY_OR_DONE(write(model, request, &writer));
    /* Someone may have put a file there in the meantime. */
    TRY_OR_DONE(export_check_target(request->target));
    status = export_writer_publish(&writer);
done:
    export_writer_close(&writer);
    return status;
}

static Status write_model(const ExportedModel *model, const ExportRequest *request,
                          ExportWriter *writer) {
    json_t *config = NULL;
    Status status = export_config(model->config, model->tokenizer, request->dtype, &config);
    if (status == OK)
        status = export_writer_put_json(writer, CONFIG_NAME, json_incref(config));
    json_decref(config);
    TRY(status);
    TRY(export_tokenizer(model, writer));
    return export_weights(model, request, writer);
}

Status export_model(const ExportedModel *model, const ExportRequest *request) {
    TRY(export_files(write_model, model, request));
    log_info("exported %s to %s: %s parameters in %s", model->name, request->target,
             figure_count((double)tensor_table_parameters(model->table)).text,
             dtype_name(request->dtype));
    return OK;
}

static bool holds_only_templates(const char *folder) {
    Names names = {0};
    bool only = folder_list(path_join(folder, TEMPLATES_FOLDER).text, &names) == OK;
    for (int i = 0; i < names.count; i++)
        only &= tokenizer_file_is_known(path_join(TEMPLATES_FOLDER, names.items[i]).text);
    names_free(&names);
    return only;
}

static bool is_exported_name(const char *folder, bool adapter, const char *name) {
    if (strcmp(name, TEMPLATES_FOLDER) == 0)
        return holds_only_templates(folder);
    if (adapter)
        return strcmp(name, ADAPTER_CONFIG_NAME) == 0 || strcmp(name, ADAPTER_WEIGHTS_NAME) == 0 ||
               tokenizer_file_is_known(name);
    return strcmp(name, CONFIG_NAME) == 0 || strcmp(name, SAFETENSORS_NAME) == 0 ||
           strcmp(name, SAFETENSORS_INDEX_NAME) == 0 || tokenizer_file_is_known(name) ||
           fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name, 0) == 0;
}

static bool holds_our_model(const char *folder) {
    char *text = NULL;
    int64_t bytes;
    bool ours =
        file_load(path_join(folder, CONFIG_NAME).text, MAX_CONFIG_BYTES, &text, &bytes) == OK &&
        export_config_is_ours(text);
    free(text);
    return ours;
}

static bool holds_our_adapter(const char *folder) {
    File file = {0};
    char start[SAFETENSORS_SIGNED_BYTES];
    bool ours = file_open(path_join(folder, ADAPTER_WEIGHTS_NAME).text, &file) == OK &&
                file_read(&file, 0, start, sizeof start) == OK && safetensors_is_signed(start);
    file_close(&file);
    return ours;
}

static Status check_folder(const char *folder) {
    Names names;
    TRY(folder_list(folder, &names));
    bool adapter = holds_our_adapter(folder), exported = adapter || holds_our_model(folder);
    Status status = OK;
    for (int i = 0; i < names.count && status == OK; i++)
        if (!exported || !is_exported_name(folder, adapter, names.items[i]))
            status = fail(ERROR_INPUT,
                          "%s holds %s, which export did not write; give a new or empty folder",
                          folder, names.items[i]);
    names_free(&names);
    return status;
}

static Status check_archive(const char *path) {
    char *text = NEW(char, MAX_CONFIG_BYTES);
    bool ours = export_writer_peek(path, CONFIG_NAME, text, MAX_CONFIG_BYTES)
                    ? export_config_is_ours(text)
                    : export_writer_peek(path, ADAPTER_WEIGHTS_NAME, text, MAX_CONFIG_BYTES) &&
                          safetensors_is_signed(text);
    free(text);
    return ours
               ? OK
               : fail(ERROR_INPUT, "%s exists, and export did not write it; give a new name", path);
}

Status export_check_target(const char *target) {
    if (!path_exists(target))
        return OK;
    if (*export_writer_suffix(target))
        return check_archive(target);
    if (!path_is_folder(target))
        return fail(ERROR_INPUT, "%s is a file; give a folder, or a name that ends in .tar.gz",
                    target);
    return check_folder(target);
}
