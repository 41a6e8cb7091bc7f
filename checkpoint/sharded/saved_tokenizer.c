#include "checkpoint/sharded/saved_tokenizer.h"

#include <xxhash.h>

#include "base/path.h"

#define MANIFEST_KEY "tokenizer"

static uint64_t checksum_of(NamedFile file) {
    return XXH3_64bits(file.data, (size_t)file.bytes);
}

static Status read_listed(const char *folder, const json_t *entry, TokenizerFiles *files) {
    const char *name = "";
    uint64_t checksum;
    TRY(error_context(json_optional_string(entry, "name", &name), "%s", folder));
    TRY(error_context(json_need_hex(entry, "checksum", &checksum), "%s", folder));
    if (!tokenizer_file_is_known(name))
        return fail(ERROR_INPUT, "%s: the manifest lists '%s', which is no tokenizer file", folder,
                    name);
    Path path = path_format("%s/" TOKENIZER_FOLDER "/%s", folder, name);
    Status status;
    int tries = 0;
    do {
        status = tokenizer_files_load(path.text, name, files);
        if (status == OK && checksum_of(tokenizer_files_get(files, name)) != checksum)
            status =
                fail(ERROR_INPUT, "%s is damaged or was edited: it fails its checksum", path.text);
    } while (remote_read_again(folder, status, &tries));
    return status;
}

Status saved_tokenizer_from_checkpoint(const Checkpoint *checkpoint, SavedTokenizer *saved) {
    const json_t *listing = json_object_get(checkpoint->manifest, MANIFEST_KEY),
                 *list = json_object_get(listing, "files");
    *saved = (SavedTokenizer){
        .from_data = json_is_true(json_object_get(listing, "from_data")),
        .source_config = json_deep_copy(json_object_get(checkpoint->manifest, SOURCE_CONFIG_KEY))};
    for (size_t i = 0; i < json_array_size(list); i++)
        TRY(read_listed(checkpoint->folder.text, json_array_get(list, i), &saved->files));
    return OK;
}

void saved_tokenizer_free(SavedTokenizer *saved) {
    tokenizer_files_free(&saved->files);
    json_decref(saved->source_config);
    *saved = (SavedTokenizer){0};
}

Status saved_tokenizer_save(const SavedTokenizer *saved, const char *folder, json_t *description) {
    const TokenizerFiles *files = &saved->files;
    json_t *list = json_array();
    NamedFile file;
    if (saved->source_config)
        json_object_set_new(description, SOURCE_CONFIG_KEY, json_deep_copy(saved->source_config));
    for (int cursor = 0; tokenizer_files_next(files, &cursor, &file);)
        json_array_append_new(list, json_pack("{s:s, s:I, s:o}", "name", file.name, "bytes",
                                              (json_int_t)file.bytes, "checksum",
                                              json_hex(checksum_of(file))));
    if (json_array_size(list) == 0) {
        json_decref(list);
        return OK;
    }
    json_object_set_new(description, MANIFEST_KEY,
                        json_pack("{s:b, s:o}", "from_data", saved->from_data, "files", list));
    return tokenizer_files_write(files, path_join(folder, TOKENIZER_FOLDER).text);
}

Status saved_tokenizer_verify(const Checkpoint *checkpoint) {
    SavedTokenizer saved;
    Status status = saved_tokenizer_from_checkpoint(checkpoint, &saved);
    saved_tokenizer_free(&saved);
    return status;
}

Status saved_tokenizer_token_ids(const SavedTokenizer *saved, json_t *config) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    if (!saved->from_data)
        return OK;
    json_t *generation;
    TRY(tokenizer_files_json(&saved->files, FILE_GENERATION_CONFIG, &generation));
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_t *id = json_object_get(generation, keys[i]);
        json_object_set(config, keys[i], id ? id : json_null());
    }
    json_decref(generation);
    return OK;
}
