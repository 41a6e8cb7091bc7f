#include "checkpoint/hf/export_contents.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/output/place.h"
#include "base/output/stamp.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/export_writer.h"
#include "checkpoint/safetensors/safetensors.h"

enum { MAX_CONFIG_BYTES = 1 << 22 };

bool export_is_archive(const char *target) {
    return *export_writer_suffix(target);
}

static bool is_weights(const char *name) {
    return strcmp(name, SAFETENSORS_NAME) == 0 || strcmp(name, SAFETENSORS_INDEX_NAME) == 0 ||
           strcmp(name, ADAPTER_WEIGHTS_NAME) == 0 ||
           fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name, 0) == 0;
}

bool export_is_config(const char *name) {
    return strcmp(name, CONFIG_NAME) == 0 || strcmp(name, ADAPTER_CONFIG_NAME) == 0;
}

static bool is_exported_name(const char *name) {
    return is_weights(name) || export_is_config(name) || tokenizer_file_is_known(name);
}

/* The steps of --export-every lie inside a target that has no room beside it. */
static bool is_passed_over(const char *folder, const char *name) {
    return draft_ignores(name) ||
           (fnmatch("*-step-[0-9]*[0-9]", name, 0) == 0 && !place_has_room_beside(folder));
}

static Status list_files(const char *folder, Names *files) {
    Names names, templates = {0};
    Status status = folder_list(folder, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        Path path = path_join(folder, names.items[i]);
        if (strcmp(names.items[i], TEMPLATES_FOLDER) == 0 && path_is_folder(path.text))
            status = folder_list(path.text, &templates);
        else if (!is_passed_over(folder, names.items[i]))
            names_add(files, names.items[i]);
    }
    for (int i = 0; i < templates.count; i++)
        names_add(files, path_join(TEMPLATES_FOLDER, templates.items[i]).text);
    names_free(&names);
    names_free(&templates);
    return status;
}

json_t *export_inventory(const char *target, bool checksums) {
    if (export_is_archive(target))
        return export_writer_inventory(target);
    json_t *present = json_object();
    Names names = {0};
    if (path_is_folder(target))
        (void)list_files(target, &names); /* what is not listed is not deleted */
    for (int i = 0; i < names.count; i++)
        if (is_exported_name(names.items[i]) && checksums)
            inventory_add(present, target, names.items[i]);
        else if (is_exported_name(names.items[i]))
            json_object_set(present, names.items[i], json_null());
    names_free(&names);
    return present;
}

bool export_stems_from(const json_t *present, const json_t *files) {
    bool any = json_object_size(files) == 0;
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)present, name, value) {
        if (is_weights(name) && !inventory_agrees(present, files, name))
            return false;
        any |= inventory_agrees(present, files, name);
    }
    return files && any;
}

bool export_has_weights_of(const json_t *present, const json_t *files) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)files, name, value) {
        if (is_weights(name) && !json_object_get(present, name))
            return false;
    }
    return export_stems_from(present, files);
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

static bool is_our_archive(const char *path) {
    char *text = NEW(char, MAX_CONFIG_BYTES);
    bool ours = export_writer_peek(path, CONFIG_NAME, text, MAX_CONFIG_BYTES)
                    ? export_config_is_ours(text)
                    : export_writer_peek(path, ADAPTER_WEIGHTS_NAME, text, MAX_CONFIG_BYTES) &&
                          safetensors_is_signed(text);
    free(text);
    return ours;
}

Status export_check_folder(const char *folder) {
    Names names = {0};
    Status status = list_files(folder, &names);
    bool adapter = holds_our_adapter(folder), exported = adapter || holds_our_model(folder);
    for (int i = 0; i < names.count && status == OK; i++) {
        const char *name = names.items[i];
        bool of_adapter =
            strcmp(name, ADAPTER_CONFIG_NAME) == 0 || strcmp(name, ADAPTER_WEIGHTS_NAME) == 0;
        if (!exported || !is_exported_name(name) ||
            (of_adapter != adapter && !tokenizer_file_is_known(name)))
            status = fail(ERROR_INPUT,
                          "%s holds %s, which export did not write; give a new or empty folder",
                          folder, name);
    }
    names_free(&names);
    return status;
}

bool export_is_recognised(const char *target) {
    return export_is_archive(target) ? is_our_archive(target)
                                     : holds_our_model(target) || holds_our_adapter(target);
}
