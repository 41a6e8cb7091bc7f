#include "data/selection/hf_dataset.h"

#include <string.h>

#include "base/json.h"
#include "data/selection/hf_card.h"

static Path beside(const SplitFiles *files, const char *name) {
    return path_format("%.*s%s", (int)files->start, files->paths[0], name);
}

/* NULL if there is no such list: the names are common enough for other programs' files. */
static json_t *read_list(const SplitFiles *files, const char *name, const char *key) {
    json_t *record;
    Path path = beside(files, name);
    if (!path_exists(path.text) || json_read(path.text, &record) != OK)
        return NULL;
    json_t *list = json_object_get(record, key);
    list = json_is_array(list) ? json_incref(list) : NULL;
    json_decref(record);
    return list;
}

/* The items are names or, with `key`, objects that have one. */
static bool lists(const json_t *list, const char *key, const char *name) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        const char *text = json_string_value(key ? json_object_get(item, key) : item);
        if (text && strcmp(text, name) == 0)
            return true;
    }
    return false;
}

/* map() and shuffle() leave their caches beside a saved data set's own files. */
static Status mark_saved_files(const SplitFiles *files, const json_t *saved) {
    for (int i = 0; i < files->count; i++)
        if (!lists(saved, "filename", files->paths[i] + files->start))
            files->splits[i] = SPLIT_NOT_DATA;
    for (size_t i = 0; i < json_array_size(saved); i++) {
        const char *name = json_string_value(json_object_get(json_array_get(saved, i), "filename"));
        if (name && !path_exists(beside(files, name).text))
            return fail(ERROR_INPUT, "%s is missing, although %s lists it; copy the data set again",
                        beside(files, name).text, beside(files, "state.json").text);
    }
    return OK;
}

static void mark_saved_splits(const SplitFiles *files, const json_t *splits) {
    bool has_train = lists(splits, NULL, "train");
    for (int i = 0; i < files->count; i++) {
        const char *path = files->paths[i] + files->start;
        Path name = path_format("%.*s", (int)strcspn(path, "/"), path);
        if (files->splits[i] == SPLIT_UNNAMED)
            files->splits[i] = lists(splits, NULL, name.text) ? hf_card_split(name.text, has_train)
                                                              : SPLIT_NOT_DATA;
    }
}

Status hf_dataset_splits(const SplitFiles *files) {
    json_t *saved = read_list(files, "state.json", "_data_files");
    json_t *splits = read_list(files, "dataset_dict.json", "splits");
    Status status = OK;
    if (saved)
        status = mark_saved_files(files, saved);
    else if (splits)
        mark_saved_splits(files, splits);
    else
        status = hf_card_splits(beside(files, "README.md").text, files);
    json_decref(saved);
    json_decref(splits);
    return status;
}
