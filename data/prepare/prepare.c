#include "data/prepare/prepare.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/log.h"
#include "data/chat/template_sources.h"
#include "data/chat/tuning.h"
#include "data/corpus/reader.h"
#include "data/prepare/chat_advice.h"
#include "data/prepare/corpus_watch.h"
#include "data/prepare/documents/row_documents.h"
#include "data/prepare/note.h"
#include "data/prepare/output.h"
#include "data/prepare/progress_bar.h"
#include "data/selection/corpus_files.h"

typedef struct {
    const PrepareSettings *settings;
    const Names *files;
    CorpusWatch watch;
    Selection members; /* of archives */
    Columns columns;
    Chat *chat;
    char *template_text;
    Failure chat_failure; /* it matters only once a conversation is met */
    RowReaderSettings rows;
    Folder folder;
    Output output;
    ProgressBar bar;
    Pool *pool;
} Work;

static void *open_worker(void *context) {
    const RowReaderSettings *rows = &((Work *)context)->rows;
    const Tokenizer *tokenizer = rows->ends.tokenizer;
    RowReader *reader = NEW(RowReader, 1);
    *reader = (RowReader){.settings = rows,
                          .encoder = tokenizer ? text_encoder_create(tokenizer) : NULL,
                          .parser = row_parser_create()};
    return reader;
}

static void encode_batch(void *worker, Batch *batch) {
    RowReader *reader = worker;
    memory_note_reading(batch->source.name.text);
    if (batch->kind == BATCH_OF_ROWS)
        row_documents_encode(reader, batch);
    else if (batch->kind == BATCH_OF_TEXT && reader->encoder)
        piece_encode(reader->encoder, batch);
    memory_note_reading(NULL);
}

static void close_worker(void *worker) {
    RowReader *reader = worker;
    text_encoder_destroy(reader->encoder);
    row_parser_destroy(reader->parser);
    free(reader);
}

static int64_t sum(const int64_t counts[PART_COUNT]) {
    return counts[PART_TRAINING] + counts[PART_HOLDOUT];
}

static Status take_batch(void *context, Batch *batch) {
    Work *work = context;
    const Output *output = &work->output;
    const char *outer = memory_note_reading(batch->source.name.text);
    Status status = output_take(&work->output, batch);
    memory_note_reading(outer);
    TRY(status);
    progress_bar_show(&work->bar, sum(output->progress->documents),
                      sum(output->progress->tokens) +
                          (output->in_text ? output->document_tokens : 0));
    return OK;
}

static uint64_t hash_settings(const Work *work) {
    const PrepareSettings *settings = work->settings;
    const char *texts[] = {TESSERA_VERSION, settings->flags.field,
                           settings->tokenizer ? tokenizer_fingerprint(settings->tokenizer) : NULL};
    double numbers[] = {
        (double)settings->shard_tokens,     settings->holdout,   settings->end,
        work->rows.completions_as_chat,     work->rows.train_on, settings->tables_as_text,
        settings->selection->reading.legacy};
    uint64_t hash = XXH3_64bits_withSeed(numbers, sizeof numbers,
                                         work->chat ? chat_fingerprint(work->chat) : 0);
    hash += settings->flags.pairs;
    for (int i = 0; i < COUNT_OF(texts); i++)
        hash = XXH3_64bits_withSeed(texts[i], texts[i] ? strlen(texts[i]) : 0, hash);
    for (int i = 0; i < settings->flags.columns.count; i++)
        hash = XXH3_64bits_withSeed(settings->flags.columns.items[i],
                                    strlen(settings->flags.columns.items[i]), hash);
    for (int i = 0; settings->files && i < TOKENIZER_FILE_COUNT; i++)
        if (settings->files->data[i])
            hash = XXH3_64bits_withSeed(settings->files->data[i], (size_t)settings->files->bytes[i],
                                        hash);
    return hash;
}

static Status read_file(Work *work, const char *name, Feed *feed) {
    bool standard = strcmp(name, STANDARD_INPUT) == 0;
    int descriptor = standard ? STDIN_FILENO : open(name, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return feed_bad_file(feed, fail_errno(ERROR_INPUT, "cannot open %s", name));
    work->bar.descriptor = descriptor;
    const char *shown = standard ? "standard input" : name, *outer = memory_note_reading(shown);
    Status status = reader_read(descriptor, shown, feed);
    memory_note_reading(outer);
    progress_bar_end_file(&work->bar);
    if (!standard)
        close(descriptor);
    return status;
}

static Status read_files(Work *work, Feed *feed) {
    for (int64_t i = feed->resume.file; i < work->files->count; i++) {
        feed->position = (Position){i, 0};
        TRY(read_file(work, work->files->items[i], feed));
        TRY(corpus_watch_check_file(&work->watch, i));
    }
    return pool_drain(work->pool);
}

static Status write_shards(Work *work) {
    const PrepareSettings *settings = work->settings;
    const PrepareProgress *progress = work->output.progress;
    TRY(pool_create(&(PoolSettings){settings->threads, work, open_worker, encode_batch,
                                    close_worker, take_batch},
                    &work->pool));
    Feed feed = {.pool = work->pool,
                 .resume = progress->next,
                 .selection = &work->members,
                 .columns = &work->columns,
                 .tables_as_text = settings->tables_as_text,
                 .pipe_flags = settings->pipe_flags};
    work->bar = progress_bar_begin(work->files, feed.resume.file, sum(progress->tokens));
    TRY(corpus_watch_check(&work->watch, read_files(work, &feed)));
    return output_finish(&work->output);
}

static void log_unread(const Work *work) {
    const Names *unused = &work->output.unused;
    Path list = {""};
    for (int i = 0; i < unused->count; i++)
        list = path_format("%s%s%s", list.text, i ? ", " : "", unused->items[i]);
    selection_log(&work->members, "archives");
    if (unused->count)
        log_info("these columns were not used: %s", list.text);
    for (int i = 0; i < unused->count; i++)
        if (strcmp(unused->items[i], "label") == 0 &&
            work->output.progress->kinds >= 1 << DOCUMENT_LABELLED)
            log_warning("the examples' \"label\" is taken for a class; if it marks bad answers, "
                        "write it as true and false");
    if (work->output.progress->effects & EFFECT_TEXT_BESIDE_CHAT)
        log_warning("the rows' \"text\" is read, and all of it is trained on; for the conversation "
                    "beside it, give --column output=output or --field conversations");
    if (work->output.progress->effects & EFFECT_PAIR_UNREAD && work->columns.count == 0)
        log_warning("the rows' \"chosen\" and \"rejected\" are not read; to train on those "
                    "preferences, give --column chosen=chosen");
    if (work->output.progress->kinds & 1 << DOCUMENT_COMPLETION && work->template_text)
        log_info("prompts and completions are joined as they are, without the tokenizer's chat "
                 "template; --as-chat lays them out by it");
    if (work->output.progress->effects & EFFECT_TYPED_TOOLS)
        log_warning("a table gives the keys of tools and of their arguments one order, and their "
                    "numbers one type, so 2 may have become 2.0; strings of JSON keep both");
}

static Status check_counts(const Work *work) {
    const PrepareProgress *progress = work->output.progress;
    int64_t documents = sum(progress->documents);
    if (documents == 0 && work->output.first_skipped.status != OK)
        return error_context(failure_raise(&work->output.first_skipped),
                             "everything was skipped, beginning with");
    if (documents == 0 && progress->unwanted > 0)
        return fail(
            ERROR_INPUT,
            "every row is marked as not to be trained on, by its label, weight or train field");
    if (documents == 0)
        return fail(ERROR_INPUT, "the input holds no text: %s is empty",
                    work->files->count == 1 ? work->files->items[0] : "every file");
    if (work->settings->holdout > 0 && progress->documents[PART_HOLDOUT] % documents == 0)
        return fail(ERROR_INPUT,
                    "--holdout %g cannot divide %lld document%s; a text file is one. Give train "
                    "--split instead",
                    work->settings->holdout, (long long)documents, documents == 1 ? "" : "s");
    return OK;
}

static Status store_tokenizer(Work *work) {
    const PrepareSettings *settings = work->settings;
    const PrepareProgress *progress = work->output.progress;
    bool has_chats = progress->kinds & 1 << DOCUMENT_CHAT;
    if (!settings->tokenizer ||
        (!has_chats && strcmp(tokenizer_fingerprint(settings->tokenizer), BYTES_TOKENIZER) == 0))
        return OK;
    if (has_chats) {
        log_info("messages are laid out %s", chat_described(work->chat));
        TRY(tuning_note(work->chat, chat_end_of_turn(work->chat), settings->tokenizer,
                        settings->files));
    } else if (progress->kinds & 1 << DOCUMENT_COMPLETION && settings->end != NO_TOKEN) {
        TRY(tuning_note(NULL, settings->end, settings->tokenizer, settings->files));
    }
    for (int part = 0; part < PART_COUNT && progress->shards[part] > 0; part++) {
        Path place = folder_part(&work->folder, part);
        TRY(tokenizer_files_write(settings->files, path_join(place.text, TOKENIZER_FOLDER).text));
    }
    return OK;
}

static void open_chat(Work *work, ChatDate date) {
    const PrepareSettings *settings = work->settings;
    ChatSettings chat = settings->flags.chat;
    chat.date = date;
    chat_close(work->chat);
    Status status = chat_open(settings->tokenizer, settings->files, &chat, &work->chat);
    failure_keep(&work->chat_failure,
                 chat_advice_add(status, settings->tokenizer, settings->files, chat.template_name));
    work->rows.chat = work->chat;
    if (work->chat && chat_replacement(work->chat))
        work->rows.template_text = chat_replacement(work->chat);
    else if (work->chat &&
             (work->template_text ||
              template_source_named(settings->files, DEFAULT_TEMPLATE, &work->template_text) == OK))
        work->rows.template_text = work->template_text ? work->template_text : "";
}

/* The same command gives the same shards on another day: work that is carried on keeps its date,
 * and so do shards that are only to be confirmed. */
static Status choose_date(Work *work, PrepareProgress *progress) {
    const PrepareSettings *settings = work->settings;
    Note old = {0};
    if (!work->chat || !chat_uses_date(work->chat))
        return OK;
    if (!settings->overwrite && !settings->insists_on_date)
        TRY(note_read(settings->out, &old));
    if (!work->folder.resumable)
        progress->date = old.date.year ? old.date : settings->flags.chat.date;
    open_chat(work, progress->date);
    return OK;
}

static Status store_note(const Work *work, PrepareProgress *progress) {
    const PrepareSettings *settings = work->settings;
    Status idle = row_flags_check(&settings->flags, progress->effects);
    if (!settings->shares_flags)
        TRY(idle);
    if (!(progress->kinds & 1 << DOCUMENT_CHAT))
        progress->date = (ChatDate){0};
    return note_write(folder_part(&work->folder, PART_TRAINING).text,
                      &(Note){progress->date, idle == OK ? ALL_EFFECTS : progress->effects});
}

Status prepare_run(const PrepareSettings *settings, PrepareProgress *result) {
    static const ChatDate any_day = {2000, 1, 1};
    Status status;
    const RowFlags *flags = &settings->flags;
    bool legacy = settings->selection->reading.legacy;
    Work work = {.settings = settings,
                 .files = &settings->selection->files,
                 .members.reading = settings->selection->reading,
                 .rows = {.ends = {settings->tokenizer, settings->end, legacy},
                          .columns = &work.columns,
                          .chat_failure = &work.chat_failure,
                          .template_text = "",
                          .train_on = flags->chat.train_on,
                          .completions_as_chat = flags->as_chat || flags->chat.template_name,
                          .bare_messages = settings->tables_as_text,
                          .pairs = flags->pairs,
                          .legacy = legacy},
                 .output = {.rows = &work.rows,
                            .folder = &work.folder,
                            .progress = result,
                            .shard_tokens = settings->shard_tokens,
                            .holdout = settings->holdout,
                            .skips = settings->skips}};
    TRY(columns_parse(flags->field, &flags->columns, &work.columns));
    if (settings->tokenizer)
        open_chat(&work, settings->insists_on_date ? flags->chat.date : any_day);
    corpus_watch_open(work.files, &work.watch);
    TRY_OR_DONE(folder_open(settings->out, work.files, hash_settings(&work), settings->skips,
                            settings->overwrite, &work.folder, result));
    TRY_OR_DONE(choose_date(&work, result));
    if (work.folder.resumable)
        log_info("resuming after %lld documents, in %s", (long long)sum(result->documents),
                 work.files->items[result->next.file]);
    TRY_OR_DONE(write_shards(&work));
    log_unread(&work);
    TRY_OR_DONE(check_counts(&work));
    TRY_OR_DONE(store_note(&work, result));
    TRY_OR_DONE(store_tokenizer(&work));
    if (result->shards[PART_HOLDOUT] > 0)
        TRY_OR_DONE(folder_sync(folder_part(&work.folder, PART_HOLDOUT).text));
    status = folder_publish(&work.folder, settings->tokenizer_path);
done:
    if (work.folder.resumable)
        log_info("the finished shards stay in %s, for the next launch to carry on from",
                 work.folder.draft.partial.text);
    pool_destroy(work.pool);
    output_free(&work.output);
    folder_close(&work.folder);
    corpus_watch_close(&work.watch);
    chat_close(work.chat);
    free(work.template_text);
    selection_free(&work.members);
    return status;
}

static Status note_first_batch(void *context, Batch *batch) {
    ((Work *)context)->output.progress->effects = batch->kind == BATCH_OF_ROWS ? batch->effects : 0;
    return fail(ERROR_INPUT, "the first rows are enough");
}

bool prepare_finds_pairs(const char *file, const RowFlags *flags) {
    PrepareProgress found = {0};
    Work work = {.rows = {.columns = &work.columns, .template_text = ""},
                 .output.progress = &found};
    PoolSettings pool = {1, &work, open_worker, encode_batch, close_worker, note_first_batch};
    int descriptor = open(file, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    if (columns_parse(flags->field, &flags->columns, &work.columns) == OK &&
        pool_create(&pool, &work.pool) == OK) {
        Feed feed = {.pool = work.pool,
                     .selection = &work.members,
                     .columns = &work.columns,
                     .pipe_flags = ""};
        if (reader_read(descriptor, file, &feed) == OK)
            (void)pool_drain(work.pool);
    }
    pool_destroy(work.pool);
    selection_free(&work.members);
    close(descriptor);
    return found.effects & EFFECT_PAIR;
}
