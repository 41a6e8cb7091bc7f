#include "engine/run/data/run_vocabulary.h"

#include <malloc.h>

#include "base/numbers.h"
#include "data/formats/listing.h"
#include "data/tokenizer/adding.h"
#include "engine/run/data/tokenizer_check.h"

typedef struct {
    TokenizerFiles files;
    Tokenizer *tokenizer; /* NULL for none */
} Opened;

static void close_opened(Opened *opened) {
    tokenizer_close(opened->tokenizer);
    tokenizer_files_free(&opened->files);
    *opened = (Opened){0};
}

/* Whatever is wrong with the data or its tokenizer is reported when they are opened and checked. */
static Opened open_beside(const char *path) {
    Opened opened = {0};
    Selection all = {.reading.legacy = true};
    TokenFile file = {0};
    if (listing_find(path, &all) == OK) {
        const char *first = all.files.items[0];
        Path folder = path_join(path_parent(first).text, TOKENIZER_FOLDER);
        if (path_is_folder(folder.text) &&
            token_file_open(first, (TokenHints){.vocabulary = MODEL_MAX_VOCABULARY}, &file) == OK &&
            file.tokenizer[0])
            (void)tokenizer_load(folder.text, &opened.files, &opened.tokenizer);
    }
    token_file_close(&file);
    selection_free(&all);
    return opened;
}

/* Gives `run` the data's tokenizer as tokenizer_check_training() will, unless that refuses it. */
static void take_from_data(const Names *paths, Opened *run, int64_t *own_size) {
    for (int i = 0; i < paths->count; i++) {
        Opened data = open_beside(paths->items[i]);
        Likeness likeness = !data.tokenizer   ? IDS_WITHIN
                            : !run->tokenizer ? IDS_DIFFER
                                              : tokenizer_likeness(run->tokenizer, data.tokenizer);
        if (likeness == IDS_WITHIN) {
            close_opened(&data);
            continue;
        }
        if (likeness == IDS_DIFFER)
            *own_size = tokenizer_size(data.tokenizer);
        close_opened(run);
        *run = data;
    }
}

/* One that cannot be read here is carried to the export all the same. */
static Status open_own(const ModelSource *model, Opened *own, bool *unreadable) {
    SavedTokenizer saved;
    Status status = source_tokenizer(model, &saved);
    own->files = saved.files;
    saved.files = (TokenizerFiles){0};
    saved_tokenizer_free(&saved);
    *unreadable = status == OK && tokenizer_files_have_vocabulary(&own->files) &&
                  tokenizer_open(&own->files, &own->tokenizer) != OK;
    return status;
}

static Status list_known(const Tokenizer *tokenizer, const Names *tokens,
                         RunVocabulary *vocabulary) {
    for (int i = 0; i < tokens->count; i++) {
        int32_t id = tokenizer_id(tokenizer, tokens->items[i]);
        if (id >= vocabulary->first_new)
            continue;
        if (vocabulary->known_count == MAX_KNOWN_TOKENS)
            return fail(ERROR_INPUT,
                        "--add-token names over %d tokens that the tokenizer has; to train so many "
                        "rows, train the embedding whole with --train-also",
                        MAX_KNOWN_TOKENS);
        vocabulary->known[vocabulary->known_count++] = id;
    }
    return OK;
}

Status run_vocabulary_find(const ModelSource *model, const Names *paths,
                           const PreparingSettings *preparing, RunVocabulary *vocabulary) {
    const Names *added_tokens = &preparing->added_tokens;
    Opened run = {0};
    bool unreadable;
    *vocabulary = (RunVocabulary){.rows = model->config.vocabulary};
    Status status = open_own(model, &run, &unreadable);
    if (status != OK || unreadable)
        goto done;
    int64_t own_size = run.tokenizer ? tokenizer_size(run.tokenizer) : 0;
    if (run.tokenizer)
        TRY_OR_DONE(tokenizer_check_new(run.tokenizer, added_tokens, preparing->with_lora));
    bool has_own = run.tokenizer;
    take_from_data(paths, &run, &own_size);
    if (!run.tokenizer)
        goto done;
    vocabulary->first_new = has_own ? own_size : tokenizer_size(run.tokenizer);
    TRY_OR_DONE(tokenizer_add_tokens(added_tokens, &run.files, &run.tokenizer));
    int64_t size = vocabulary->size = tokenizer_size(run.tokenizer);
    if (preparing->with_lora)
        TRY_OR_DONE(list_known(run.tokenizer, added_tokens, vocabulary));
    vocabulary->rows =
        max64(vocabulary->rows, size > own_size ? size : tokenizer_file_size(run.tokenizer));
done:
    close_opened(&run);
    malloc_trim(0);
    return status;
}
