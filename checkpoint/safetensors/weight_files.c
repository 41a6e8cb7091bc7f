#include "checkpoint/safetensors/weight_files.h"

#include <stdlib.h>

#include "base/memory.h"

/* Each entry gains its file, and where that file's data starts. */
static Status add_entries(WeightFiles *files, json_t *entries, int64_t start) {
    const char *name;
    json_t *entry;
    json_t *place = json_pack("[i, I]", files->count - 1, (json_int_t)start);
    Status status = OK;
    json_object_foreach(entries, name, entry) {
        if (json_object_get(files->tensors, name))
            TRY_OR_DONE(fail(ERROR_INPUT, "%.200s: it is also in another file", name));
        json_object_set(entry, "place", place);
        json_object_set(files->tensors, name, entry);
    }
done:
    json_decref(place);
    return status;
}

Status weight_files_add(WeightFiles *files, const char *path) {
    File file;
    json_t *entries = NULL;
    int64_t start;
    TRY(file_open(path, &file));
    APPEND(files->files, files->count) = file;
    if (!files->tensors)
        files->tensors = json_object();
    Status status = safetensors_read_header(&file, &entries, &start);
    if (status == OK)
        status = add_entries(files, entries, start);
    json_decref(entries);
    return error_context(status, "%s", path);
}

Status weight_files_add_indexed(WeightFiles *files, const char *folder) {
    Path path = path_join(folder, SAFETENSORS_INDEX_NAME);
    json_t *index, *entry;
    TRY(json_read(path.text, &index));
    json_t *map = json_object_get(index, "weight_map"), *seen = json_object();
    const char *tensor;
    Status status =
        json_object_size(map) ? OK : fail(ERROR_INPUT, "%s has no weight_map", path.text);
    json_object_foreach(map, tensor, entry) {
        const char *name = json_string_value(entry);
        if (!name || strchr(name, '/'))
            TRY_OR_DONE(fail(ERROR_INPUT, "%s: the file of %.200s is not a name in this folder",
                             path.text, tensor));
        if (json_object_get(seen, name))
            continue;
        json_object_set_new(seen, name, json_true());
        if (!path_exists(path_join(folder, name).text))
            TRY_OR_DONE(fail(ERROR_INPUT, "%s lists %.200s, which is missing; download or copy it",
                             path.text, name));
        TRY_OR_DONE(weight_files_add(files, path_join(folder, name).text));
    }
done:
    json_decref(seen);
    json_decref(index);
    return status;
}

void weight_files_forget_names(WeightFiles *files) {
    json_decref(files->tensors);
    files->tensors = NULL;
}

void weight_files_close(WeightFiles *files) {
    weight_files_forget_names(files);
    for (int i = 0; i < files->count; i++)
        file_close(&files->files[i]);
    free(files->files);
    *files = (WeightFiles){0};
}

static int64_t item_of(const json_t *entry, const char *key, size_t index) {
    return json_integer_value(json_array_get(json_object_get(entry, key), index));
}

FileEntry weight_files_find(const WeightFiles *files, const char *name, const char *suffix) {
    char *whole = memory_format("%s%s", name, suffix);
    const json_t *entry = json_object_get(files->tensors, whole);
    free(whole);
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    int64_t first = item_of(entry, "data_offsets", 0);
    return (FileEntry){
        .json = entry,
        .dtype = dtype ? dtype : "missing",
        .place = {(int)item_of(entry, "place", 0), item_of(entry, "place", 1) + first},
        .bytes = item_of(entry, "data_offsets", 1) - first};
}

Status file_entry_check(const FileEntry *entry, const char *dtype, FileShape shape) {
    if (strcmp(entry->dtype, dtype) != 0)
        return fail(ERROR_INPUT, "its dtype is %.20s, and should be %s", entry->dtype, dtype);
    TRY(safetensors_check_shape(entry->json, shape));
    return safetensors_check_any(entry->json, &(int){0});
}

bool weight_files_have_stem(const WeightFiles *files, const char *name, const char *suffix,
                            const char *instead) {
    return path_has_suffix(name, suffix) &&
           weight_files_find(
               files, path_format("%.*s", (int)(strlen(name) - strlen(suffix)), name).text, instead)
               .json;
}
