/* The small files of a Hugging Face folder that say how text becomes tokens and where generation
 * stops, held in memory so that they can travel from a model or a data set to an export. */
#pragma once

#include "data/tokenizer/text/json_python.h"

/* Where a folder of token shards, or a checkpoint, keeps them. */
#define TOKENIZER_FOLDER "tokenizer"
/* Within it or a model's folder: a NAME.jinja for each chat template but the default. */
#define TEMPLATES_FOLDER "additional_chat_templates"

/* Those that have one fixed name. */
typedef enum {
    FILE_TOKENIZER,
    FILE_TOKENIZER_CONFIG,
    FILE_SPECIAL_TOKENS,
    FILE_ADDED_TOKENS,
    FILE_CHAT_TEMPLATE,
    FILE_CHAT_TEMPLATE_JSON,
    FILE_GENERATION_CONFIG,
    FILE_SENTENCEPIECE,
    FILE_VOCABULARY,
    FILE_MERGES,
    TOKENIZER_FILE_COUNT
} TokenizerFile;

typedef struct {
    char *name; /* the path from the folder */
    char *data;
    int64_t bytes;
} NamedFile;

/* Zeroed, it holds none. */
typedef struct {
    char *data[TOKENIZER_FILE_COUNT]; /* NULL for a file that is absent */
    int64_t bytes[TOKENIZER_FILE_COUNT];
    char *paths[TOKENIZER_FILE_COUNT]; /* that they were loaded from, for messages; or NULL */
    NamedFile *others;                 /* named templates, and what only other programs read */
    int other_count;
    bool class_is_overruled; /* by the type of the model that they go with; see classes.h */
} TokenizerFiles;

const char *tokenizer_file_name(TokenizerFile file);
/* Whether a path from a model's folder is one of a tokenizer's files. */
bool tokenizer_file_is_known(const char *name);

/* Gives each file in turn, from a `cursor` of 0, and then false. It still belongs to `files`. */
bool tokenizer_files_next(const TokenizerFiles *files, int *cursor, NamedFile *file);
/* Its data is NULL if there is none. */
NamedFile tokenizer_files_get(const TokenizerFiles *files, const char *name);
/* Adds or replaces the file of a known name, and takes over `data`. */
void tokenizer_files_put(TokenizerFiles *files, const char *name, char *data, int64_t bytes);

/* Adds those that `folder` has. Free them even if this fails. */
Status tokenizer_files_read(const char *folder, TokenizerFiles *files);
/* Adds the one of a known name, from a path of any name. */
Status tokenizer_files_load(const char *path, const char *name, TokenizerFiles *files);
/* Makes `folder` if need be, and syncs it and the files. */
Status tokenizer_files_write(const TokenizerFiles *files, const char *folder);
/* Gives `files` what `other` has, and leaves that empty. They keep their processors' settings,
 * which go with a model's towers for images and sound. */
void tokenizer_files_take(TokenizerFiles *files, TokenizerFiles *other);
/* The same, but they also keep their generation_config.json or their lack of one. */
void tokenizer_files_replace(TokenizerFiles *files, TokenizerFiles *other);
void tokenizer_files_free(TokenizerFiles *files);

/* Whether there is a vocabulary among them, in any format. */
bool tokenizer_files_have_vocabulary(const TokenizerFiles *files);

/* Where it was loaded from, or else its name. */
const char *tokenizer_files_path(const TokenizerFiles *files, TokenizerFile file);
/* As json_python.h holds it. A file that is absent gives an empty object. */
Status tokenizer_files_json(const TokenizerFiles *files, TokenizerFile file, json_t **object);
/* Without a generation_config.json, transformers takes its settings from the model's config.json.
 * This makes one of those, if there is none. */
void tokenizer_files_default_generation(TokenizerFiles *files, const json_t *config);
/* Releases `object`. */
void tokenizer_files_set_json(TokenizerFiles *files, TokenizerFile file, json_t *object);
