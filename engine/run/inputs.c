/* A run's data. Text is first prepared into the run's folder by rank 0, while the others wait. */
#include <glob.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/log.h"
#include "checkpoint/hf/hub.h"
#include "data/formats/listing.h"
#include "data/selection/corpus_files.h"
#include "engine/run/preparing.h"
#include "engine/run/run.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

enum { MAX_DEPTH = 64 };

typedef struct {
    Run *run;
    const char *input;
    Reading reading;
    Path out;
    atomic_bool done;
    Failure failure;
} Preparation;

static uint64_t hash_text(uint64_t key, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), key);
}

/* Of names, sizes and times, so that a resume need not read the text to know it unchanged. */
static uint64_t hash_files(uint64_t key, const char *path, const char *run, int depth) {
    struct stat status = {0};
    Names entries;
    if (strcmp(path_absolute(path).text, run) == 0 || stat(path, &status) != 0)
        return key;
    if (!S_ISDIR(status.st_mode))
        return hash_text(key, path_format("%s %lld %lld %ld", path_name(path).text,
                                          (long long)status.st_size,
                                          (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec)
                                  .text);
    if (depth == MAX_DEPTH || folder_list(path, &entries) != OK)
        return key;
    for (int i = 0; i < entries.count; i++)
        key = hash_files(key, path_join(path, entries.items[i]).text, run, depth + 1);
    names_free(&entries);
    return key;
}

static uint64_t hash_matches(uint64_t key, const char *input, const char *run) {
    glob_t found = {0};
    if (path_exists(input))
        key = hash_files(key, input, run, 0);
    else if (glob(input, 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            key = hash_files(key, found.gl_pathv[i], run, 0);
    globfree(&found);
    return key;
}

/* The split chooses among an archive's members. */
static uint64_t hash_selection(uint64_t key, const Selection *selection, const char *run) {
    const Names *files = &selection->files;
    key = hash_text(key, path_format("split %d", selection->reading.split).text);
    for (int i = 0; i < files->count; i++)
        key = hash_files(hash_text(key, files->items[i]), files->items[i], run, 0);
    return key;
}

/* Named for all that decides the tokens. A legacy run's keeps the name that it has. */
static Path prepared_folder(const Run *run, const char *input, const Selection *selection,
                            const Tokenizer *tokenizer) {
    uint64_t key =
        hash_text(hash_text(0, input), tokenizer ? tokenizer_fingerprint(tokenizer) : "");
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        bool decides = option->commands & COMMAND_PREPARE && option->commands & COMMAND_TRAIN &&
                       strcmp(option->group, "Tokens") == 0;
        json_t *value = decides ? option_get(option, run->given) : NULL;
        if (json_is_string(value))
            key = hash_text(hash_text(key, option->name), json_string_value(value));
        json_decref(value);
    }
    Path own = path_absolute(run->folder.path.text);
    key = selection->reading.legacy ? hash_matches(key, input, own.text)
                                    : hash_selection(key, selection, own.text);
    return path_format("%s/data/%016llx", run->folder.path.text, (unsigned long long)key);
}

/* Leaves `tokenizer` NULL where there is none, which serves rows that are already tokens. */
static Status find_tokenizer(const Run *run, SavedTokenizer *saved, Tokenizer **tokenizer) {
    if (run->given->tokenizer)
        return tokenizer_find(run->given->tokenizer, &saved->files, tokenizer);
    TRY(saved_tokenizer_from_source(&run->source, saved));
    bool has_own = tokenizer_files_have_vocabulary(&saved->files);
    bool takes_bytes =
        run->source.config.vocabulary == BYTES_VOCABULARY && (!has_own || saved->from_data);
    if (!takes_bytes)
        return has_own ? tokenizer_open(&saved->files, tokenizer) : OK;
    saved_tokenizer_free(saved);
    return tokenizer_find(BYTES_TOKENIZER, &saved->files, tokenizer);
}

static void *prepare(void *argument) {
    Preparation *work = argument;
    Run *run = work->run;
    SavedTokenizer saved = {0};
    Tokenizer *tokenizer = NULL;
    Selection selection = {.reading = work->reading};
    Status status;
    TRY_OR_DONE(find_tokenizer(run, &saved, &tokenizer));
    if (tokenizer && work->reading.legacy)
        TRY_OR_DONE(tokenizer_reopen_alone(&saved.files, &tokenizer));
    TRY_OR_DONE(
        corpus_files_list(&(Names){(char **)&work->input, 1}, run->folder.path.text, &selection));
    selection_log(&selection, work->reading.split == SPLIT_TRAIN ? "data" : "evaluation");
    work->out = prepared_folder(run, work->input, &selection, tokenizer);
    if (path_exists(work->out.text))
        goto done;
    TRY_OR_DONE(run_folder_claim(&run->folder));
    log_info("preparing %s", work->input);
    status = preparing_run(run->given, &selection, work->out.text, tokenizer,
                           tokenizer ? &saved.files : NULL);
    if (status != OK)
        rmdir(path_parent(work->out.text).text); /* if it holds nothing */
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
static void wait_together(Run *run, Preparation *work) {
    for (double pause = 0.001;; pause = pause < 0.2 ? 2 * pause : pause) {
        int64_t votes[] = {work->done, signals_received()};
        control_mark(run->job.control, 0, "preparing the data");
        Status status = agree_on_maximum(run->job.control, "preparing", votes, COUNT_OF(votes));
        if (status != OK) {
            log_error(error_message());
            _exit(error_exit_status(status));
        }
        if (votes[1]) {
            log_info("interrupted by %s; the same command carries on", signals_name((int)votes[1]));
            (void)control_conclude(run->job.control, OK);
            _exit(EXIT_INTERRUPTED);
        }
        if (votes[0])
            return;
        clock_sleep(pause);
    }
}

static Status prepare_together(Run *run, const char *input, Reading reading, Names *paths) {
    Preparation work = {.run = run, .input = input, .reading = reading};
    pthread_t thread;
    bool first = run->job.self->rank == 0;
    if (first && pthread_create(&thread, NULL, prepare, &work) != 0)
        return fail(ERROR_SYSTEM, "cannot start a thread to prepare %s", input);
    wait_together(run, &work);
    if (first)
        pthread_join(thread, NULL);
    TRY(failure_raise(&work.failure));
    TRY(agree_broadcast(run->job.control, "the prepared data", &work.out, sizeof work.out));
    names_add(paths, work.out.text);
    return OK;
}

static Status locate(void *context, const char *name, Reading reading, Names *paths) {
    Run *run = context;
    if (listing_is_raw(name, inputs_hints(run->given, run->source.config.vocabulary)))
        return prepare_together(run, name, reading, paths);
    names_add(paths, name);
    return OK;
}

/* A run keeps the way that it reads its data, until it is given other data. */
static bool reads_as_legacy(const Run *run) {
    const Options *given = run->given;
    const json_t *manifest = run->checkpoint.manifest;
    if (!run->resumed || !progress_is_legacy(manifest) ||
        (run->branching && given->reset & RESET_DATA))
        return false;
    const json_t *saved = json_object_get(json_object_get(manifest, "settings"), "data");
    bool same = (int)json_array_size(saved) == given->data.count;
    for (int i = 0; i < given->data.count && same; i++) {
        const char *before = json_string_value(json_array_get(saved, (size_t)i));
        same = before && path_is_same(before, given->data.items[i]);
    }
    return same || !given->accept_changes;
}

Status run_open_data(Run *run) {
    const Options *options = run->given;
    int64_t vocabulary = run->source.config.vocabulary;
    Status status;
    Names paths = {0}, evaluated = {0};
    Reading reading = {SPLIT_TRAIN, &evaluated, reads_as_legacy(run)};
    if (reading.legacy)
        log_info("the data is read as the earlier version that began this run read it: every file "
                 "of a folder, and no field of a row but its content");
    inputs_list_evaluated(options, vocabulary, reading.legacy, &evaluated);
    for (int i = 0; i < options->data.count; i++)
        TRY_OR_DONE(locate(run, options->data.items[i], reading, &paths));
    TRY_OR_DONE(inputs_open(options, &paths, vocabulary, reading, &run->inputs));
    status = evaluator_open(&run->evaluator, options, &paths, vocabulary, reading, locate, run);
done:
    names_free(&paths);
    names_free(&evaluated);
    return status;
}
