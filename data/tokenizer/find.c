/* From the name that a user gives to a tokenizer's files. */
#include "base/hub.h"
#include "data/tokenizer/parts.h"

static Status read_folder(const char *folder, TokenizerFiles *files) {
    Path path = path_join(folder, "config.json");
    TRY(tokenizer_files_read(folder, files));
    if (files->data[FILE_GENERATION_CONFIG] || !path_exists(path.text))
        return OK;
    json_t *config;
    TRY(json_read(path.text, &config));
    tokenizer_files_default_generation(files, config);
    json_decref(config);
    return OK;
}

/* Only a file with the standard name is taken to belong with those beside it. */
static Status read_files(const char *name, TokenizerFiles *files) {
    const char *standard = tokenizer_file_name(FILE_TOKENIZER);
    Path place = path_format("%s", name);
    if (!path_exists(name) && hub_is_name(name) && !path_has_suffix(name, ".json"))
        TRY(hub_find(name, &place));
    if (path_is_folder(place.text)) {
        Path inner = path_join(place.text, TOKENIZER_FOLDER);
        bool carried =
            !path_exists(path_join(place.text, standard).text) && path_is_folder(inner.text);
        return read_folder(carried ? inner.text : place.text, files);
    }
    if (!path_exists(name))
        return fail(ERROR_INPUT,
                    "%s does not exist; a tokenizer is bytes, a tokenizer.json, or a model's "
                    "folder or hub name (owner/model)",
                    name);
    if (path_has_suffix(name, ".model"))
        return fail(ERROR_INPUT,
                    "%s: SentencePiece files are not supported; give the model's tokenizer.json",
                    name);
    if (strcmp(path_name(name).text, standard) == 0)
        return read_folder(path_parent(name).text, files);
    return tokenizer_files_load(name, standard, files);
}

Status tokenizer_find(const char *name, TokenizerFiles *files, Tokenizer **tokenizer) {
    bool bytes = strcmp(name, BYTES_TOKENIZER) == 0;
    if (bytes)
        bytes_tokenizer_files(files);
    else
        TRY(read_files(name, files));
    TRY(error_context(tokenizer_open(files, tokenizer), "%s", name));
    (*tokenizer)->raw_bytes = bytes;
    return OK;
}
