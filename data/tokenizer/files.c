#include "data/tokenizer/files.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#define MAX_FILE_BYTES (128 * MIB)
#define PROCESSOR_NAMES "*processor_config.json"

static const char *const names[TOKENIZER_FILE_COUNT] = {
    [FILE_TOKENIZER] = "tokenizer.json",
    [FILE_TOKENIZER_CONFIG] = "tokenizer_config.json",
    [FILE_SPECIAL_TOKENS] = "special_tokens_map.json",
    [FILE_ADDED_TOKENS] = "added_tokens.json",
    [FILE_CHAT_TEMPLATE] = "chat_template.jinja",
    [FILE_CHAT_TEMPLATE_JSON] = "chat_template.json",
    [FILE_GENERATION_CONFIG] = "generation_config.json",
    [FILE_SENTENCEPIECE] = "tokenizer.model",
    [FILE_VOCABULARY] = "vocab.json",
    [FILE_MERGES] = "merges.txt",
};

static const char *const other_names[] = {
    (TEMPLATES_FOLDER "/*.jinja"),
    "tokenizer.*.json", /* for some versions of transformers */
    "tokenizer.model.*",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "spiece.model",
    "sentencepiece*.model",
    "vocab.txt",
    "tokenization_*.py",
    PROCESSOR_NAMES,
};

const char *tokenizer_file_name(TokenizerFile file) {
    return names[file];
}

static int file_named(const char *name) {
    for (int file = 0; file < TOKENIZER_FILE_COUNT; file++)
        if (strcmp(name, names[file]) == 0)
            return file;
    return -1;
}

bool tokenizer_file_is_known(const char *name) {
    for (int i = 0; i < COUNT_OF(other_names); i++)
        if (fnmatch(other_names[i], name, FNM_PATHNAME) == 0)
            return true;
    return file_named(name) >= 0;
}

bool tokenizer_files_next(const TokenizerFiles *files, int *cursor, NamedFile *file) {
    while (*cursor < TOKENIZER_FILE_COUNT && !files->data[*cursor])
        ++*cursor;
    int at = (*cursor)++;
    if (at >= TOKENIZER_FILE_COUNT + files->other_count)
        return false;
    *file = at < TOKENIZER_FILE_COUNT
                ? (NamedFile){(char *)names[at], files->data[at], files->bytes[at]}
                : files->others[at - TOKENIZER_FILE_COUNT];
    return true;
}

NamedFile tokenizer_files_get(const TokenizerFiles *files, const char *name) {
    NamedFile file;
    for (int cursor = 0; tokenizer_files_next(files, &cursor, &file);)
        if (strcmp(file.name, name) == 0)
            return file;
    return (NamedFile){0};
}

void tokenizer_files_put(TokenizerFiles *files, const char *name, char *data, int64_t bytes) {
    int file = file_named(name), at = 0;
    if (file >= 0) {
        free(files->data[file]);
        files->data[file] = data;
        files->bytes[file] = bytes;
        return;
    }
    while (at < files->other_count && strcmp(files->others[at].name, name) != 0)
        at++;
    if (at >= files->other_count)
        APPEND(files->others, files->other_count) = (NamedFile){.name = memory_format("%s", name)};
    free(files->others[at].data);
    files->others[at].data = data;
    files->others[at].bytes = bytes;
}

Status tokenizer_files_load(const char *path, const char *name, TokenizerFiles *files) {
    char *data;
    int64_t bytes;
    TRY(file_load(path, MAX_FILE_BYTES, &data, &bytes));
    tokenizer_files_put(files, name, data, bytes);
    for (int file = 0; file < TOKENIZER_FILE_COUNT; file++)
        if (files->data[file] == data) {
            free(files->paths[file]);
            files->paths[file] = memory_format("%s", path);
        }
    return OK;
}

const char *tokenizer_files_path(const TokenizerFiles *files, TokenizerFile file) {
    return files->paths[file] ? files->paths[file] : names[file];
}

/* `inner` is empty, or a folder's name and a slash. */
static Status read_folder(const char *folder, const char *inner, TokenizerFiles *files) {
    Names entries = {0};
    Path place = path_join(folder, inner);
    Status status = path_is_folder(place.text) ? folder_list(place.text, &entries) : OK;
    for (int i = 0; i < entries.count && status == OK; i++) {
        Path name = path_format("%s%s", inner, entries.items[i]),
             path = path_join(folder, name.text);
        if (tokenizer_file_is_known(name.text) && path_exists(path.text))
            status = tokenizer_files_load(path.text, name.text, files);
    }
    names_free(&entries);
    return status;
}

Status tokenizer_files_read(const char *folder, TokenizerFiles *files) {
    TRY(read_folder(folder, "", files));
    return read_folder(folder, TEMPLATES_FOLDER "/", files);
}

Status tokenizer_files_write(const TokenizerFiles *files, const char *folder) {
    Path templates = path_join(folder, TEMPLATES_FOLDER);
    NamedFile file;
    TRY(folder_create(folder));
    for (int cursor = 0; tokenizer_files_next(files, &cursor, &file);) {
        if (strchr(file.name, '/'))
            TRY(folder_create(templates.text));
        TRY(file_save(path_join(folder, file.name).text, file.data, file.bytes));
    }
    if (files->other_count > 0 && path_exists(templates.text))
        TRY(folder_sync(templates.text));
    return folder_sync(folder);
}

void tokenizer_files_free(TokenizerFiles *files) {
    for (int file = 0; file < TOKENIZER_FILE_COUNT; file++) {
        free(files->data[file]);
        free(files->paths[file]);
    }
    for (int i = 0; i < files->other_count; i++) {
        free(files->others[i].name);
        free(files->others[i].data);
    }
    free(files->others);
    *files = (TokenizerFiles){0};
}

bool tokenizer_files_have_vocabulary(const TokenizerFiles *files) {
    return files->data[FILE_TOKENIZER] || files->data[FILE_SENTENCEPIECE] ||
           files->data[FILE_VOCABULARY];
}

Status tokenizer_files_json(const TokenizerFiles *files, TokenizerFile file, json_t **object) {
    if (!files->data[file]) {
        *object = json_object();
        return OK;
    }
    const char *outer = memory_note_reading(tokenizer_files_path(files, file));
    Status status = json_python_parse(files->data[file], files->bytes[file], object);
    memory_note_reading(outer);
    return error_context(status, "%s", names[file]);
}

void tokenizer_files_default_generation(TokenizerFiles *files, const json_t *config) {
    static const char *const keys[] = {"bos_token_id",
                                       "eos_token_id",
                                       "pad_token_id",
                                       "do_sample",
                                       "temperature",
                                       "top_k",
                                       "top_p",
                                       "typical_p",
                                       "repetition_penalty",
                                       "num_beams",
                                       "max_length",
                                       "min_length",
                                       "length_penalty",
                                       "no_repeat_ngram_size",
                                       "early_stopping",
                                       "bad_words_ids",
                                       "suppress_tokens",
                                       "begin_suppress_tokens",
                                       "forced_bos_token_id",
                                       "forced_eos_token_id"};
    if (files->data[FILE_GENERATION_CONFIG] || !config)
        return;
    json_t *generation = json_object();
    const json_t *levels[] = {json_object_get(config, "text_config"), config};
    for (int level = 0; level < COUNT_OF(levels); level++)
        for (int i = 0; i < COUNT_OF(keys); i++)
            if (json_present(levels[level], keys[i]))
                json_object_set(generation, keys[i], json_present(levels[level], keys[i]));
    tokenizer_files_set_json(files, FILE_GENERATION_CONFIG, generation);
}

void tokenizer_files_set_json(TokenizerFiles *files, TokenizerFile file, json_t *object) {
    free(files->data[file]);
    files->data[file] = json_python_print(object);
    files->bytes[file] = (int64_t)strlen(files->data[file]);
    json_decref(object);
}

static bool is_processor(const NamedFile *file) {
    return fnmatch(PROCESSOR_NAMES, file->name, FNM_PATHNAME) == 0;
}

void tokenizer_files_take(TokenizerFiles *files, TokenizerFiles *other) {
    int kept = 0;
    for (NamedFile *file = other->others; file < other->others + other->other_count; file++)
        if (is_processor(file)) {
            free(file->name);
            free(file->data);
        } else {
            other->others[kept++] = *file;
        }
    other->other_count = kept;
    for (NamedFile *file = files->others; file < files->others + files->other_count; file++)
        if (is_processor(file)) {
            tokenizer_files_put(other, file->name, file->data, file->bytes);
            file->data = NULL;
        }
    tokenizer_files_free(files);
    *files = *other;
    *other = (TokenizerFiles){0};
}

void tokenizer_files_replace(TokenizerFiles *files, TokenizerFiles *other) {
    tokenizer_files_put(other, tokenizer_file_name(FILE_GENERATION_CONFIG),
                        files->data[FILE_GENERATION_CONFIG], files->bytes[FILE_GENERATION_CONFIG]);
    files->data[FILE_GENERATION_CONFIG] = NULL;
    tokenizer_files_take(files, other);
}
