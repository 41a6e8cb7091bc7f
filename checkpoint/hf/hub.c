#include "checkpoint/hf/hub.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/numbers.h"

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum { MAX_PART_BYTES = 96, MAX_REFERENCE_BYTES = 256 };

/* The length of the owner's or the model's name at `text`; 0 if none is there. */
static size_t part_length(const char *text) {
    size_t length = strspn(text, ALPHANUMERIC "_-.");
    bool valid = length > 0 && length <= MAX_PART_BYTES && !strchr("-.", text[0]) &&
                 !strchr("-.", text[length - 1]);
    return valid ? length : 0;
}

bool hub_is_name(const char *name) {
    size_t owner = part_length(name);
    if (owner == 0 || name[owner] != '/')
        return false;
    size_t model = part_length(name + owner + 1);
    return model > 0 && name[owner + 1 + model] == '\0' && !strstr(name, "--") &&
           !strstr(name, "..");
}

static Path cache_folder(void) {
    static const char *const places[][2] = {{"HF_HUB_CACHE", ""},
                                            {"HF_HOME", "/hub"},
                                            {"XDG_CACHE_HOME", "/huggingface/hub"},
                                            {"HOME", "/.cache/huggingface/hub"}};
    const char *home = getenv("HOME");
    for (int i = 0; i < COUNT_OF(places); i++) {
        const char *value = getenv(places[i][0]);
        if (value && home && strncmp(value, "~/", 2) == 0)
            return path_format("%s%s%s", home, value + 1, places[i][1]);
        if (value && *value)
            return path_format("%s%s", value, places[i][1]);
    }
    return path_format(".cache/huggingface/hub");
}

static bool find_snapshot(const char *repository, Path *folder) {
    char *commit;
    int64_t bytes;
    if (file_load(path_join(repository, "refs/main").text, MAX_REFERENCE_BYTES, &commit, &bytes) !=
        OK)
        return false;
    int length = (int)strspn(commit, ALPHANUMERIC);
    *folder = path_format("%s/snapshots/%.*s", repository, length, commit);
    free(commit);
    return length > 0 && path_is_folder(folder->text);
}

Status hub_find(const char *name, Path *folder) {
    if (!hub_is_name(name))
        return fail(ERROR_INPUT, "%s is not a hub name, which has the form owner/model", name);
    Path cache = cache_folder(), snapshot;
    int owner = (int)strcspn(name, "/");
    if (!find_snapshot(
            path_format("%s/models--%.*s--%s", cache.text, owner, name, name + owner + 1).text,
            &snapshot))
        return fail(ERROR_INPUT,
                    "%s is neither a file or folder nor a model in the Hugging Face cache, %s; if "
                    "it is on the hub, download it with: hf download %s",
                    name, cache.text, name);
    *folder = snapshot;
    return OK;
}

Status tokenizer_find(const char *name, TokenizerFiles *files, Tokenizer **tokenizer) {
    if (path_exists(name) || !hub_is_name(name) || path_has_suffix(name, ".json"))
        return tokenizer_load(name, files, tokenizer);
    Path folder;
    TRY(hub_find(name, &folder));
    return error_context(tokenizer_load(folder.text, files, tokenizer), "%s", name);
}
