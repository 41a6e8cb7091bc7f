/* From a path to a tokenizer's files. */
#include "base/path.h"
#include "data/tokenizer/bytes.h"
#include "data/tokenizer/classes.h"
#include "data/tokenizer/parts.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/vocab_txt.h"

static Status read_folder(const char *folder, TokenizerFiles *files) {
    Path path = path_join(folder, "config.json");
    TRY(tokenizer_files_read(folder, files));
    TRY(error_context(vocab_txt_convert(files), "%s", folder));
    if (!path_exists(path.text))
        return OK;
    json_t *config;
    TRY(json_read(path.text, &config));
    tokenizer_files_default_generation(files, config);
    files->class_is_overruled =
        class_is_overruled(json_string_value(json_object_get(config, "model_type")));
    json_decref(config);
    return OK;
}

/* Whatever its name, it needs tokenizer_config.json to say whether it is cased. */
static Status read_vocab_txt(const char *name, TokenizerFiles *files) {
    const char *settings = tokenizer_file_name(FILE_TOKENIZER_CONFIG);
    Path beside = path_join(path_parent(name).text, settings);
    if (path_exists(beside.text))
        TRY(tokenizer_files_load(beside.text, settings, files));
    TRY(tokenizer_files_load(name, VOCAB_TXT, files));
    return error_context(vocab_txt_convert(files), "%s", name);
}

/* Only a tokenizer.json with that name is taken to belong with those beside it. */
static Status read_files(const char *name, TokenizerFiles *files) {
    const char *standard = tokenizer_file_name(FILE_TOKENIZER);
    if (path_is_folder(name)) {
        Path inner = path_join(name, TOKENIZER_FOLDER);
        bool is_inside = !path_exists(path_join(name, standard).text) && path_is_folder(inner.text);
        return read_folder(is_inside ? inner.text : name, files);
    }
    if (!path_exists(name))
        return fail(
            ERROR_INPUT,
            "%s does not exist; a tokenizer is bytes, a tokenizer.json or vocab.txt, or a model's "
            "folder or hub name (owner/model)",
            name);
    if (path_has_suffix(name, ".model"))
        return fail(ERROR_INPUT,
                    "%s: SentencePiece files are not supported; give the model's tokenizer.json",
                    name);
    if (strcmp(path_name(name).text, standard) == 0)
        return read_folder(path_parent(name).text, files);
    return path_has_suffix(name, ".txt") ? read_vocab_txt(name, files)
                                         : tokenizer_files_load(name, standard, files);
}

Status tokenizer_load(const char *path, TokenizerFiles *files, Tokenizer **tokenizer) {
    bool bytes = strcmp(path, BYTES_TOKENIZER) == 0;
    if (bytes)
        bytes_tokenizer_files(files);
    else
        TRY(read_files(path, files));
    TRY(error_context(tokenizer_open(files, tokenizer), "%s", path));
    (*tokenizer)->raw_bytes = bytes;
    return OK;
}
