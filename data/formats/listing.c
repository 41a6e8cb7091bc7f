#include "data/formats/listing.h"

#include <glob.h>
#include <string.h>

#include "base/numbers.h"

static const char *const token_suffixes[] = {".h5", ".hdf5", ".npy", ".bin", ".ds", NULL};
/* These describe a token file beside them. */
static const char *const side_suffixes[] = {".idx", ".index", ".metadata", ".loss", NULL};

static bool has_any_suffix(const char *name, const char *const *suffixes) {
    while (*suffixes && !path_has_suffix(name, *suffixes))
        suffixes++;
    return *suffixes != NULL;
}

static Status list_folder(const char *folder, Names *paths) {
    Names entries;
    TRY(folder_list(folder, &entries));
    for (int i = 0; i < entries.count; i++)
        if (entries.items[i][0] != '.' && has_any_suffix(entries.items[i], token_suffixes))
            names_add(paths, path_join(folder, entries.items[i]).text);
    names_free(&entries);
    return OK;
}

static void list_matches(const char *pattern, Names *paths) {
    glob_t found = {0};
    if (glob(pattern, 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (!has_any_suffix(found.gl_pathv[i], side_suffixes))
                names_add(paths, found.gl_pathv[i]);
    globfree(&found);
}

Status listing_find(const char *name, Selection *selection) {
    Status status = OK;
    Names paths = {0};
    if (strcmp(name, SYNTHETIC_NAME) != 0 && path_is_folder(name)) {
        TRY_OR_DONE(list_folder(name, &paths));
        status = paths.count ? selection_add_folder(selection, name, &paths)
                             : fail(ERROR_INPUT,
                                    "%s has no .h5, .npy, .bin or .ds files; turn text into tokens "
                                    "with 'tessera prepare'",
                                    name);
    } else if (!path_exists(name) && strpbrk(name, "*?[")) {
        list_matches(name, &paths);
        selection_add_matches(selection, &paths);
        status = paths.count ? OK : fail(ERROR_INPUT, "no file matches %s", name);
    } else {
        Path file = megatron_tokens_path(name);
        if (has_any_suffix(file.text, side_suffixes))
            *strrchr(file.text, '.') = '\0';
        selection_add_file(selection, file.text);
    }
done:
    names_free(&paths);
    return status;
}

bool listing_is_raw(const char *name, TokenHints hints) {
    Selection all = {.reading.legacy = true};
    bool raw = listing_find(name, &all) == OK ? token_file_is_raw(all.files.items[0], hints)
                                              : path_is_folder(name);
    selection_free(&all);
    return raw;
}
