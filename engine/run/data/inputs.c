#include "engine/run/data/inputs.h"

#include <glob.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/log.h"
#include "checkpoint/hf/hub.h"
#include "data/formats/listing.h"
#include "data/masked_lm/stored/example_files.h"
#include "data/prepare/note.h"
#include "data/selection/corpus_files.h"
#include "data/selection/folder_visits.h"
#include "engine/run/data/prepared_copies.h"
#include "engine/run/files/visibility.h"
#include "shard/cluster/agreement.h"

enum { MAX_TEMPLATE_BYTES = 128 << 20 };

typedef struct {
    PreparingSettings settings;
    const Names *deciding;
    const DataOwner *owner;
    const char *input;
    Reading reading;
    struct {
        Path out;
        Note note;
    } result;
    atomic_bool done;
    Failure failure;
} Preparation;

static uint64_t hash_text(uint64_t key, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), key);
}

/* Of names, sizes and times, so that a resume need not read the text to know it unchanged. */
static uint64_t hash_found(uint64_t key, const char *path, const char *run, FolderVisits *visits) {
    struct stat status = {0};
    Names entries;
    if (strcmp(path_absolute(path).text, run) == 0 || stat(path, &status) != 0)
        return key;
    if (!S_ISDIR(status.st_mode))
        return hash_text(key, path_format("%s %lld %lld %ld", path_name(path).text,
                                          (long long)status.st_size,
                                          (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec)
                                  .text);
    if (folder_visits_enter(visits, path, &status) != OK)
        return key;
    (void)folder_list(path, &entries);
    for (int i = 0; i < entries.count; i++)
        key = hash_found(key, path_join(path, entries.items[i]).text, run, visits);
    names_free(&entries);
    folder_visits_leave(visits, &status);
    return key;
}

static uint64_t hash_files(uint64_t key, const char *path, const char *run) {
    FolderVisits visits = {0};
    key = hash_found(key, path, run, &visits);
    folder_visits_free(&visits);
    return key;
}

static uint64_t hash_matches(uint64_t key, const char *input, const char *run) {
    glob_t found = {0};
    if (path_exists(input))
        key = hash_files(key, input, run);
    else if (glob(input, 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            key = hash_files(key, found.gl_pathv[i], run);
    globfree(&found);
    return key;
}

/* The split chooses among an archive's members. */
static uint64_t hash_selection(uint64_t key, const Selection *selection, const char *run) {
    const Names *files = &selection->files;
    key = hash_text(key, path_format("split %d", selection->reading.split).text);
    for (int i = 0; i < files->count; i++)
        key = hash_files(hash_text(key, files->items[i]), files->items[i], run);
    return key;
}

/* A template's name may be that of a file. One that cannot be read is refused on preparing. */
static uint64_t hash_content(uint64_t key, const char *name) {
    char *text;
    int64_t bytes;
    if (!name || file_load(name, MAX_TEMPLATE_BYTES, &text, &bytes) != OK)
        return key;
    key = XXH3_64bits_withSeed(text, (size_t)bytes, key);
    free(text);
    return key;
}

/* Named for all that decides the tokens. An earlier version's run keeps the name that it has. */
static Path prepared_folder(const Preparation *work, const Selection *selection,
                            const Tokenizer *tokenizer) {
    uint64_t key =
        hash_text(hash_text(0, work->input), tokenizer ? tokenizer_fingerprint(tokenizer) : "");
    for (int i = 0; i < work->deciding->count; i++)
        key = hash_text(key, work->deciding->items[i]);
    key = hash_content(key, work->settings.rows.chat.template_name);
    if (work->settings.rows.pairs)
        key = hash_text(key, "pairs");
    if (!work->settings.tables_as_text)
        key = hash_text(key, "tables");
    Path own = path_absolute(work->owner->folder);
    key = selection->reading.legacy ? hash_matches(key, work->input, own.text)
                                    : hash_selection(key, selection, own.text);
    return path_format("%s/data/%016llx", work->owner->folder, (unsigned long long)key);
}

/* Leaves `tokenizer` NULL where there is none, which serves rows that are already tokens. */
static Status find_tokenizer(const Preparation *work, SavedTokenizer *saved,
                             Tokenizer **tokenizer) {
    if (work->settings.tokenizer)
        return tokenizer_find(work->settings.tokenizer, &saved->files, tokenizer);
    if (!work->owner->model)
        return OK;
    TRY(source_tokenizer(work->owner->model, saved));
    bool has_own = tokenizer_files_have_vocabulary(&saved->files);
    const ModelConfig *config = &work->owner->model->config;
    bool is_bare = saved->from_data && !saved->files.data[FILE_CHAT_TEMPLATE];
    bool takes_bytes = config->vocabulary == BYTES_VOCABULARY
                           ? !has_own || is_bare
                           : !has_own && config->grown_from == BYTES_VOCABULARY;
    if (!takes_bytes)
        return has_own ? tokenizer_open(&saved->files, tokenizer) : OK;
    saved_tokenizer_free(saved);
    return tokenizer_find(BYTES_TOKENIZER, &saved->files, tokenizer);
}

static Status make_tokens(const Preparation *work, const Selection *selection, const char *folder,
                          const Tokenizer *tokenizer, TokenizerFiles *files) {
    if (work->owner->claim_folder)
        TRY(work->owner->claim_folder(work->owner->context));
    log_info("preparing %s", work->input);
    TRY(prepared_copies_begin(folder));
    Status status =
        preparing_run(&work->settings, selection, folder, tokenizer, tokenizer ? files : NULL);
    if (status != OK)
        prepared_copies_abandon(folder);
    return status;
}

static void *prepare(void *argument) {
    Preparation *work = argument;
    SavedTokenizer saved = {0};
    Tokenizer *tokenizer = NULL;
    Selection selection = {.reading = work->reading};
    Status status;
    TRY_OR_DONE(find_tokenizer(work, &saved, &tokenizer));
    if (tokenizer && work->reading.legacy)
        TRY_OR_DONE(tokenizer_reopen_alone(&saved.files, &tokenizer));
    TRY_OR_DONE(preparing_add_tokens(&work->settings, work->owner->trains && !work->owner->resumed,
                                     &saved.files, &tokenizer));
    TRY_OR_DONE(
        corpus_files_list(&(Names){(char **)&work->input, 1}, work->owner->folder, &selection));
    selection_log(&selection, work->reading.split == SPLIT_TRAIN ? "data" : "evaluation");
    Path folder = prepared_folder(work, &selection, tokenizer);
    if (!prepared_copies_exist(folder.text))
        TRY_OR_DONE(make_tokens(work, &selection, folder.text, tokenizer, &saved.files));
    TRY_OR_DONE(prepared_copies_settle(folder.text, &work->result.out));
    status = note_read(work->result.out.text, &work->result.note);
done:
    failure_keep(&work->failure, status);
    tokenizer_close(tokenizer);
    saved_tokenizer_free(&saved);
    selection_free(&selection);
    malloc_trim(0);
    work->done = true;
    return NULL;
}

/* It may take longer than any timeout, so the ranks keep meeting meanwhile. The thread cannot be
 * called back; an interrupted preparation is taken up again, as after a crash. */
static void wait_together(Control *control, Preparation *work) {
    for (double pause = 0.001;; pause = pause < 0.2 ? 2 * pause : pause) {
        int64_t busy = !work->done;
        control_mark(control, 0, "preparing the data");
        Status status = agree_on_maximum(control, "preparing", &busy, 1);
        if (status != OK) {
            status = control_conclude(control, status);
            log_failure(status);
            _exit(error_exit_status(status));
        }
        if (!busy)
            return;
        clock_sleep(pause);
    }
}

static Status take_turn(Preparation *work, bool prepares) {
    pthread_t thread;
    work->done = !prepares;
    if (prepares && pthread_create(&thread, NULL, prepare, work) != 0)
        return fail(ERROR_SYSTEM, "cannot start a thread to prepare %s", work->input);
    wait_together(work->owner->control, work);
    if (prepares)
        pthread_join(thread, NULL);
    return failure_raise(&work->failure);
}

static void fix_date(Preparation *work, ChatDate date) {
    work->settings.insists_on_date = date.year;
    if (date.year)
        work->settings.rows.chat.date = date;
}

/* A host that does not see rank 0's tokens makes the same. Its other ranks then find those. */
static Status prepare_on_other_hosts(Preparation *work, const Membership *self) {
    bool lacks = !path_is_folder(work->result.out.text);
    fix_date(work, work->result.note.date);
    TRY(take_turn(work, lacks && self->local_rank == 0));
    return take_turn(work, lacks && self->local_rank != 0);
}

static Status prepare_together(Preparation *work) {
    const DataOwner *owner = work->owner;
    if (!owner->control) {
        prepare(work);
        return failure_raise(&work->failure);
    }
    const Membership *self = control_membership(owner->control);
    TRY(take_turn(work, owner->every_rank || self->rank == 0));
    if (owner->every_rank)
        return OK;
    TRY(agree_broadcast(owner->control, "the prepared data", &work->result, sizeof work->result));
    return owner->may_be_unshared ? prepare_on_other_hosts(work, self)
                                  : folder_await(work->result.out.text);
}

bool inputs_is_corpus(const char *name, TokenHints hints, const ModelSource *model) {
    bool reads_examples = model && model_is_encoder(&model->config);
    return listing_is_raw(name, hints) && !(reads_examples && example_files_format(name));
}

Status inputs_locate(Inputs *inputs, const char *name, Reading reading, Names *paths) {
    if (!inputs_is_corpus(name, inputs->hints, inputs->owner->model)) {
        names_add(paths, name);
        return OK;
    }
    const DataOwner *owner = inputs->owner;
    Preparation work = {.settings = *inputs->settings,
                        .deciding = inputs->deciding,
                        .owner = owner,
                        .input = name,
                        .reading = reading};
    ChatDate date = owner->record.date.year ? owner->record.date : inputs->date;
    work.settings.shares_flags = inputs->several;
    work.settings.tables_as_text = owner->record.tables_as_text;
    fix_date(&work, date);
    TRY(prepare_together(&work));
    names_add(paths, work.result.out.text);
    inputs->effects |= work.result.note.effects;
    inputs->date = date.year ? date : work.result.note.date;
    return OK;
}

Status inputs_finish(const Inputs *inputs, ReadingRecord *record) {
    *record = inputs->owner->record;
    if (!record->date.year)
        record->date = inputs->date;
    return row_flags_check(&inputs->settings->rows, inputs->effects);
}
