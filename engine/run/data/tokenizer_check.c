#include "engine/run/data/tokenizer_check.h"

#include <malloc.h>
#include <string.h>

#include "base/log.h"
#include "checkpoint/hf/hub.h"
#include "data/chat/tuning.h"
#include "data/tokenizer/adding.h"
#include "data/tokenizer/classes.h"
#include "models/config/family.h"

typedef struct {
    const Dataset *dataset;
    SavedTokenizer *saved;
    bool training, replaces, extends;
} Check;

typedef struct {
    TokenizerFiles files;
    Tokenizer *tokenizer; /* NULL for shards that were moved away from their tokenizer's files */
} DataTokenizer;

static Status open_data_tokenizer(const Check *check, DataTokenizer *data) {
    const char *fingerprint = check->dataset->tokenizer;
    if (check->dataset->given_tokenizer)
        return tokenizer_find(check->dataset->given_tokenizer, &data->files, &data->tokenizer);
    if (strcmp(fingerprint, BYTES_TOKENIZER) == 0)
        return tokenizer_load(BYTES_TOKENIZER, &data->files, &data->tokenizer);
    Path folder = dataset_tokenizer_folder(check->dataset);
    if (!path_is_folder(folder.text))
        return OK;
    TRY(tokenizer_load(folder.text, &data->files, &data->tokenizer));
    if (strcmp(tokenizer_fingerprint(data->tokenizer), fingerprint) == 0)
        return OK;
    if (strcmp(tokenizer_file_fingerprint(data->tokenizer), fingerprint) != 0)
        return fail(ERROR_INPUT,
                    "%s is not the tokenizer that the shards beside it were made with; prepare "
                    "them again",
                    folder.text);
    log_warning("%s was prepared without the tokens that only the files beside tokenizer.json "
                "list, so any in its text are spelt out; prepare it again for a new run",
                check->dataset->name);
    return tokenizer_reopen_alone(&data->files, &data->tokenizer);
}

/* The model's tokenizer may have more tokens, as one does that was given chat tokens. */
Likeness tokenizer_likeness(const Tokenizer *own, const Tokenizer *data) {
    for (int32_t id = 0; id < tokenizer_size(data); id++) {
        const char *theirs = tokenizer_token(data, id), *ours = tokenizer_token(own, id);
        if (theirs && !ours) {
            error_set("id %d is \"%.60s\" in the data and unknown to the model", id, theirs);
            return id >= tokenizer_size(own) ? IDS_EXTEND : IDS_DIFFER;
        }
        if (theirs && strcmp(theirs, ours) != 0) {
            error_set("id %d is \"%.60s\" in the data and \"%.60s\" to the model", id, theirs,
                      ours);
            return IDS_DIFFER;
        }
    }
    return IDS_WITHIN;
}

static Likeness compare(const Tokenizer *own, const Tokenizer *data, const char *fingerprint) {
    if (data)
        return tokenizer_likeness(own, data);
    if (strcmp(tokenizer_fingerprint(own), fingerprint) == 0 ||
        strcmp(tokenizer_file_fingerprint(own), fingerprint) == 0)
        return IDS_WITHIN;
    error_set("its fingerprint is %s, and the model's %s", fingerprint, tokenizer_fingerprint(own));
    return IDS_DIFFER;
}

static bool same_file(const TokenizerFiles *a, const TokenizerFiles *b, TokenizerFile file) {
    return a->data[file] && b->data[file] && a->bytes[file] == b->bytes[file] &&
           memcmp(a->data[file], b->data[file], (size_t)a->bytes[file]) == 0;
}

/* Sets `keep` unless the data's tokenizer is to replace the model's. */
static Status check_own(const Check *check, DataTokenizer *data, bool *keep) {
    const TokenizerFiles *files = &check->saved->files;
    Tokenizer *own = NULL;
    *keep = tokenizer_files_have_vocabulary(files);
    if (!*keep ||
        (data->tokenizer && same_file(files, &data->files, FILE_TOKENIZER) &&
         strcmp(tokenizer_file_fingerprint(data->tokenizer), check->dataset->tokenizer) == 0))
        return OK;
    if (tokenizer_open(files, &own) != OK) {
        log_warning("cannot check that --data %s was prepared with the model's tokenizer: %s",
                    check->dataset->name, error_message());
        return OK;
    }
    Likeness likeness = compare(own, data->tokenizer, check->dataset->tokenizer);
    tokenizer_close(own);
    if (likeness == IDS_EXTEND && check->extends) {
        /* Every id in the settings for generation means what it did. */
        tokenizer_files_replace(&check->saved->files, &data->files);
        return OK;
    }
    *keep = likeness == IDS_WITHIN;
    if (*keep)
        return OK;
    Path difference =
        path_format("--data %s was prepared with another tokenizer than the model's: %s",
                    check->dataset->name, error_message());
    if (!check->training)
        return fail(ERROR_INPUT, "%s. Prepare it with the model's", difference.text);
    if (!check->replaces)
        return fail(ERROR_INPUT,
                    "%s. Prepare it with the model's, or add --accept-changes to go on with the "
                    "data's",
                    difference.text);
    log_warning("%s; the model's is dropped", difference.text);
    return OK;
}

static void take_over(const Check *check, DataTokenizer *data) {
    tokenizer_files_take(&check->saved->files, &data->files);
    check->saved->from_data = true;
    if (!data->tokenizer)
        log_warning("the folder '" TOKENIZER_FOLDER "' that prepare wrote is not beside the shards "
                    "of %s, so checkpoints and exports will have no tokenizer",
                    check->dataset->name);
    else if (tokenizer_size(data->tokenizer) > check->dataset->hints.vocabulary)
        log_warning("the data's tokenizer has %d ids and the model only %lld; the run will fail "
                    "at the first token beyond them",
                    tokenizer_size(data->tokenizer), (long long)check->dataset->hints.vocabulary);
}

static Status check_source(const Check *check) {
    Status status;
    DataTokenizer data = {0};
    bool keep;
    TRY_OR_DONE(open_data_tokenizer(check, &data));
    TRY_OR_DONE(check_own(check, &data, &keep));
    if (!keep && check->training)
        take_over(check, &data);
done:
    tokenizer_close(data.tokenizer);
    tokenizer_files_free(&data.files);
    return status;
}

static Status check_sources(const Blend *blend, Check check) {
    SavedTokenizer *saved = check.saved;
    const Dataset *first = NULL;
    for (const Dataset *dataset = blend->datasets; dataset < blend->datasets + blend->count;
         dataset++) {
        if (!dataset->tokenizer[0] || (first && strcmp(first->tokenizer, dataset->tokenizer) == 0))
            continue;
        /* Only the first source may replace the tokenizer; the rest must go with it. */
        check.dataset = dataset;
        check.training &= !first;
        TRY(check_source(&check));
        if (first && !tokenizer_files_have_vocabulary(&saved->files))
            return fail(ERROR_INPUT, "%s and %s were prepared with different tokenizers",
                        first->name, dataset->name);
        first = first ? first : dataset;
    }
    malloc_trim(0); /* a parsed vocabulary is many small blocks, and no part of the memory plan */
    return OK;
}

Status tokenizer_check(const Blend *blend, SavedTokenizer *saved) {
    return check_sources(blend, (Check){.saved = saved});
}

static Status add_tokens(const TokenizerChoice *choice, TokenizerFiles *files) {
    const Names *tokens = choice->added_tokens;
    Tokenizer *tokenizer = NULL;
    if (!tokenizer_files_have_vocabulary(files))
        return fail(ERROR_INPUT, "--add-token needs a tokenizer, and neither the model nor the "
                                 "data has one");
    Status status = error_context(tokenizer_open(files, &tokenizer), "--add-token");
    if (status == OK)
        status = tokenizer_add_tokens(tokens, files, &tokenizer);
    tokenizer_close(tokenizer);
    return status;
}

Status tokenizer_check_training(const Blend *blend, const TokenizerChoice *choice,
                                SavedTokenizer *saved) {
    TRY(check_sources(blend, (Check){.saved = saved,
                                     .training = true,
                                     .replaces = choice->replaces,
                                     .extends = !choice->resumed}));
    if (choice->added_tokens->count > 0)
        TRY(add_tokens(choice, &saved->files));
    for (int i = 0; i < blend->count; i++)
        if (blend->datasets[i].tokenizer[0] && !blend->datasets[i].given_tokenizer)
            TRY(tuning_adopt(dataset_tokenizer_folder(&blend->datasets[i]).text,
                             saved->from_data ? NULL : saved->source_config, &saved->files));
    malloc_trim(0);
    return OK;
}

/* Tokens that only one of the two has lie in rows that the other has never used. */
static Status compare_with_companion(const Tokenizer *own, const Tokenizer *theirs,
                                     const char *who) {
    int32_t ids = (int32_t)min64(tokenizer_size(own), tokenizer_size(theirs));
    for (int32_t id = 0; id < ids; id++) {
        const char *mine = tokenizer_token(own, id), *other = tokenizer_token(theirs, id);
        if (mine && other && strcmp(mine, other) != 0)
            return fail(ERROR_INPUT,
                        "%s has another vocabulary: to its tokenizer id %d is \"%.60s\", and to "
                        "that of the model that trains it is \"%.60s\"; the two must have the same",
                        who, id, other, mine);
    }
    if (tokenizer_size(own) != tokenizer_size(theirs))
        log_warning("the tokenizer of %s has %d ids, and that of the model that trains has %d; the "
                    "rest agree",
                    who, tokenizer_size(theirs), tokenizer_size(own));
    return OK;
}

Status tokenizer_check_companion(const SavedTokenizer *saved, const ModelSource *companion,
                                 const char *role) {
    SavedTokenizer carried;
    Tokenizer *own = NULL, *theirs = NULL;
    Path who = path_format("the %s %s", role, companion->where.text);
    Status status = source_tokenizer(companion, &carried);
    if (status == OK && tokenizer_files_have_vocabulary(&saved->files) &&
        tokenizer_files_have_vocabulary(&carried.files) &&
        !same_file(&saved->files, &carried.files, FILE_TOKENIZER)) {
        if (tokenizer_open(&saved->files, &own) == OK &&
            tokenizer_open(&carried.files, &theirs) == OK)
            status = compare_with_companion(own, theirs, who.text);
        else
            log_warning("cannot check that %s has the same tokenizer: %s", who.text,
                        error_message());
    }
    tokenizer_close(own);
    tokenizer_close(theirs);
    saved_tokenizer_free(&carried);
    malloc_trim(0);
    return status;
}

void tokenizer_warn_of_class(const ModelConfig *config, const SavedTokenizer *saved) {
    const char *type = config->family->name;
    const TokenizerClass *class;
    ClassReason reason;
    if (class_that_differs(type, &saved->files, &class, &reason) != OK)
        log_warning("cannot check how transformers will load the tokenizer: %s", error_message());
    else if (class && reason == CLASS_NAMED)
        log_info("text is split as tokenizer.json says; transformers 5 loads it as %s, which has "
                 "its own pattern and can give other ids",
                 class->name);
    else if (class)
        log_warning("transformers 5 loads the tokenizer of a %s model as %s, which splits text by "
                    "its own pattern and not by this tokenizer's, so AutoTokenizer will give other "
                    "ids than training had; %s",
                    type, class->name,
                    reason == CLASS_FORCED
                        ? "load the export's with PreTrainedTokenizerFast.from_pretrained()"
                        : "set tokenizer_class to PreTrainedTokenizerFast in "
                          "tokenizer_config.json");
    malloc_trim(0);
}
