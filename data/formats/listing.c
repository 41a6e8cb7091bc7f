#include "data/formats/listing.h"

#include <glob.h>
#include <string.h>

#include "data/formats/readers/megatron.h"

static bool has_token_suffix(const char *path) {
    return token_file_format_by_name(path) != NULL;
}

static Status list_folder(const char *folder, SuffixTest *has_suffix, Names *paths) {
    Names entries;
    TRY(folder_list(folder, &entries));
    for (int i = 0; i < entries.count; i++)
        if (entries.items[i][0] != '.' && has_suffix(entries.items[i]))
            names_add(paths, path_join(folder, entries.items[i]).text);
    names_free(&entries);
    return OK;
}

static void list_matches(const char *pattern, Names *paths) {
    glob_t found = {0};
    if (glob(pattern, 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (!token_file_is_side(found.gl_pathv[i]))
                names_add(paths, found.gl_pathv[i]);
    globfree(&found);
}

Status listing_find_with(const char *name, SuffixTest *has_suffix, Selection *selection) {
    Status status = OK;
    Names paths = {0};
    if (strcmp(name, SYNTHETIC_NAME) != 0 && path_is_folder(name)) {
        TRY_OR_DONE(list_folder(name, has_suffix, &paths));
        status = paths.count
                     ? selection_add_folder(selection, name, &paths)
                     : fail(ERROR_INPUT,
                            "%s has no %s files; turn text into tokens with 'tessera prepare'",
                            name, token_file_suffixes().text);
    } else if (!path_exists(name) && strpbrk(name, "*?[")) {
        list_matches(name, &paths);
        selection_add_matches(selection, &paths);
        status = paths.count ? OK : fail(ERROR_INPUT, "no file matches %s", name);
    } else {
        Path file = megatron_tokens_path(name);
        if (token_file_is_side(file.text))
            *strrchr(file.text, '.') = '\0';
        selection_add_file(selection, file.text);
    }
done:
    names_free(&paths);
    return status;
}

Status listing_find(const char *name, Selection *selection) {
    return listing_find_with(name, has_token_suffix, selection);
}

bool listing_is_raw(const char *name, TokenHints hints) {
    Selection all = {.reading.legacy = true};
    bool raw = listing_find(name, &all) == OK ? token_file_is_raw(all.files.items[0], hints)
                                              : path_is_folder(name);
    selection_free(&all);
    return raw;
}
