#include "data/selection/hf_card.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/yaml_file.h"

#define MAX_CARD_BYTES (64 * MIB)

typedef const yaml_node_t *Node;

DataSplit hf_card_split(const char *name, bool has_train) {
    DataSplit split = split_of_name(name);
    return has_train && !split_is_held_out(split) && strcmp(name, "train") != 0 ? SPLIT_OTHER
                                                                                : split;
}

static const char *text_of(Node node) {
    return yaml_file_scalar(node) ? yaml_file_scalar(node) : "";
}

static Node field(yaml_document_t *yaml, Node map, const char *key) {
    if (!map || map->type != YAML_MAPPING_NODE)
        return NULL;
    for (const yaml_node_pair_t *pair = map->data.mapping.pairs.start;
         pair < map->data.mapping.pairs.top; pair++)
        if (strcmp(text_of(yaml_document_get_node(yaml, pair->key)), key) == 0)
            return yaml_document_get_node(yaml, pair->value);
    return NULL;
}

/* NULL past the end. What is no list stands for a list of itself. */
static Node item(yaml_document_t *yaml, Node list, int index) {
    if (!list || list->type != YAML_SEQUENCE_NODE)
        return index == 0 ? list : NULL;
    const yaml_node_item_t *at = list->data.sequence.items.start + index;
    return at < list->data.sequence.items.top ? yaml_document_get_node(yaml, *at) : NULL;
}

static bool matches(const char *pattern, const char *path) {
    pattern += strncmp(pattern, "./", 2) == 0 ? 2 : 0;
    const char *stars = strstr(pattern, "**");
    if (!stars)
        return fnmatch(pattern, path, FNM_PATHNAME) == 0;
    Path loose =
        path_format("%.*s%s", (int)(stars + 1 - pattern), pattern, stars + 2 + (stars[2] == '/'));
    return fnmatch(loose.text, path, 0) == 0;
}

/* SPLIT_UNNAMED leaves it to the file's name. */
static DataSplit split_in(yaml_document_t *yaml, Node subset, const char *path) {
    const char *folder = text_of(field(yaml, subset, "data_dir"));
    size_t length = strlen(folder) - path_has_suffix(folder, "/");
    if (length > 0 && (strncmp(path, folder, length) != 0 || path[length] != '/'))
        return SPLIT_OTHER;
    path += length + (length > 0);
    Node entries = field(yaml, subset, "data_files"), entry, pattern;
    bool has_train = false;
    for (int i = 0; (entry = item(yaml, entries, i)); i++)
        has_train |= strcmp(text_of(field(yaml, entry, "split")), "train") == 0;
    DataSplit found = entries ? SPLIT_OTHER : SPLIT_UNNAMED;
    for (int i = 0; (entry = item(yaml, entries, i)); i++) {
        bool bare = entry->type == YAML_SCALAR_NODE;
        DataSplit split = hf_card_split(text_of(field(yaml, entry, "split")), has_train);
        split = split == SPLIT_UNNAMED ? SPLIT_TRAIN : split;
        for (int j = 0; (pattern = item(yaml, bare ? entry : field(yaml, entry, "path"), j)); j++)
            if (split < found && matches(text_of(pattern), path))
                found = split;
    }
    return found;
}

static bool is_present(yaml_document_t *yaml, Node subset, const SplitFiles *files) {
    for (int i = 0; i < files->count; i++)
        if (files->splits[i] == SPLIT_UNNAMED &&
            split_in(yaml, subset, files->paths[i] + files->start) != SPLIT_OTHER)
            return true;
    return false;
}

/* People often download one subset alone, so only those count that have files here. */
static Status choose_subset(yaml_document_t *yaml, const SplitFiles *files, Node *chosen) {
    Node subsets = field(yaml, yaml_document_get_root_node(yaml), "configs"), subset;
    Path names = {""};
    int present = 0;
    for (int i = 0; (subset = item(yaml, subsets, i)); i++) {
        if (!is_present(yaml, subset, files))
            continue;
        const char *name = text_of(field(yaml, subset, "config_name"));
        *chosen = subset;
        if (strcmp(name, "default") == 0 ||
            strcasecmp(text_of(field(yaml, subset, "default")), "true") == 0)
            return OK;
        if (strlen(names.text) < 200)
            names = path_format("%s%s%s", names.text, present ? ", " : "", name);
        present++;
    }
    return present <= 1 ? OK
                        : fail(ERROR_INPUT,
                               "the data set has %d subsets (%s) and no default; give the folder "
                               "or the files of the one that you want",
                               present, names.text);
}

static Status read_subsets(const char *text, int64_t bytes, int64_t first_line,
                           const SplitFiles *files) {
    yaml_document_t yaml;
    TRY(yaml_file_parse(&(YamlText){text, bytes, first_line, "its configs have"}, &yaml));
    Node subset = NULL;
    Status status = choose_subset(&yaml, files, &subset);
    for (int i = 0; i < files->count && subset; i++)
        if (files->splits[i] == SPLIT_UNNAMED)
            files->splits[i] = split_in(&yaml, subset, files->paths[i] + files->start);
    yaml_document_delete(&yaml);
    return status;
}

/* The rest of the header is often far longer, and says nothing of files. */
static Status read_header(const char *header, const SplitFiles *files) {
    bool has_rows = false;
    for (int i = 0; i < files->count; i++)
        has_rows |= split_may_be_rows(files->paths[i]);
    for (int i = 0; i < files->count && has_rows; i++)
        if (!split_may_be_data(files->paths[i]))
            files->splits[i] = SPLIT_NOT_DATA;
    const char *start = strstr(header, "\nconfigs:"), *end = start;
    if (!start)
        return OK;
    do
        end += 1 + strcspn(end + 1, "\n");
    while (*end && strchr(" -#\r\n", end[1]) && end[1]);
    int64_t line = 1;
    for (const char *at = header; at < start; at++)
        line += *at == '\n';
    return read_subsets(start, end - start, line, files);
}

Status hf_card_splits(const char *card, const SplitFiles *files) {
    char *text;
    int64_t bytes;
    if (!path_exists(card) || file_load(card, MAX_CARD_BYTES, &text, &bytes) != OK)
        return OK;
    char *header = text + strspn(text, "\xEF\xBB\xBF \r\n");
    char *end = strncmp(header, "---", 3) == 0 ? strstr(header, "\n---") : NULL;
    if (end)
        *end = '\0';
    const char *outer = memory_note_reading(card);
    Status status = end ? read_header(header, files) : OK;
    memory_note_reading(outer);
    free(text);
    return error_context(status, "%s", card);
}
