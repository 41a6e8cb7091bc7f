#include "data/prepare/folder.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "data/formats/shard_writer.h"
#include "data/prepare/note.h"
#include "data/selection/corpus_files.h"
#include "data/tokenizer/files.h"

#define RECORD_NAME "progress"

enum { BLOCK = 1 << 14 };

typedef struct {
    uint64_t check; /* of `progress`, seeded with the identity of its inputs */
    PrepareProgress progress;
} Record;

Path folder_part(const Folder *folder, int part) {
    return part == PART_HOLDOUT ? path_join(folder->draft.partial.text, HOLDOUT_FOLDER)
                                : folder->draft.partial;
}

/* The files in `out` and in the folders that prepare makes there, by their paths from `out`. */
static Status list_output(const char *out, const char *inner, Names *found) {
    Names names = {0};
    Path here = path_format("%s%s%s", out, *inner ? "/" : "", inner);
    Status status = path_exists(here.text) ? folder_list(here.text, &names) : OK;
    for (int i = 0; i < names.count && status == OK; i++) {
        Path name = path_format("%s%s", inner, names.items[i]);
        bool own = strcmp(name.text, TOKENIZER_FOLDER) == 0 ||
                   strcmp(name.text, HOLDOUT_FOLDER) == 0 ||
                   strcmp(name.text, HOLDOUT_FOLDER "/" TOKENIZER_FOLDER) == 0 ||
                   path_has_suffix(name.text, TOKENIZER_FOLDER "/" TEMPLATES_FOLDER);
        if (own && path_is_folder(path_join(out, name.text).text))
            status = list_output(out, path_format("%s/", name.text).text, found);
        else
            names_add(found, name.text);
    }
    names_free(&names);
    return status;
}

/* A tokenizer with no shard beside it is the user's own. */
static Status check_output(const char *out, const Names *found) {
    bool has_shards = false;
    for (int i = 0; i < found->count; i++)
        has_shards |= shard_number(found->items[i]) >= 0;
    for (int i = 0; i < found->count; i++) {
        const char *inner = strstr(found->items[i], TOKENIZER_FOLDER "/");
        bool own = inner ? tokenizer_file_is_known(inner + strlen(TOKENIZER_FOLDER "/"))
                         : shard_number(path_name(found->items[i]).text) >= 0 ||
                               strcmp(found->items[i], NOTE_NAME) == 0;
        if (!own || !has_shards)
            return fail(
                ERROR_INPUT,
                "--out %s holds %s, which prepare did not write; give a new or empty folder", out,
                found->items[i]);
    }
    return OK;
}

static uint64_t *identify(const Names *inputs, uint64_t hash) {
    uint64_t *identities = NEW(uint64_t, inputs->count);
    for (int i = 0; i < inputs->count; i++) {
        const char *name = inputs->items[i];
        struct stat info;
        if (strcmp(name, STANDARD_INPUT) == 0 || stat(name, &info) != 0 || !S_ISREG(info.st_mode))
            break;
        int64_t facts[] = {(int64_t)info.st_ino, info.st_size, info.st_mtim.tv_sec,
                           info.st_mtim.tv_nsec};
        hash = XXH3_64bits_withSeed(name, strlen(name), hash);
        identities[i] = hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    return identities;
}

/* 0 if the work cannot be carried on from there. */
static uint64_t check_of(const Folder *folder, const PrepareProgress *progress) {
    int64_t file = progress->next.file;
    if (file < 0 || file >= folder->input_count || !folder->identities[file])
        return 0;
    return XXH3_64bits_withSeed(progress, sizeof *progress, folder->identities[file]);
}

static Path record_path(const Folder *folder) {
    return path_join(folder->draft.partial.text, RECORD_NAME);
}

static bool read_record(const Folder *folder, bool may_skip, PrepareProgress *progress) {
    File file;
    Record record;
    bool valid = file_open(record_path(folder).text, &file) == OK &&
                 file_read(&file, 0, &record, sizeof record) == OK && record.check &&
                 record.check == check_of(folder, &record.progress) &&
                 (may_skip || record.progress.skipped_rows + record.progress.skipped_files == 0);
    file_close(&file);
    for (int part = 0; part < PART_COUNT; part++)
        for (int64_t i = 0; valid && i < record.progress.shards[part]; i++)
            valid = path_exists(shard_path(folder_part(folder, part).text, i).text);
    if (valid)
        *progress = record.progress;
    return valid;
}

Status folder_record(Folder *folder, const PrepareProgress *progress) {
    Record record = {check_of(folder, progress), *progress};
    if (!record.check)
        return OK;
    Path fresh = path_format("%s.new", record_path(folder).text);
    for (int part = 0; part < PART_COUNT; part++)
        if (progress->shards[part] > 0)
            TRY(folder_sync(folder_part(folder, part).text));
    TRY(file_save(fresh.text, &record, sizeof record));
    TRY(path_commit(fresh.text, record_path(folder).text));
    folder->resumable = true;
    return OK;
}

/* Leaves only what `progress` counts. The record goes first, so that it never outlives a shard. */
static Status tidy(const Folder *folder, const PrepareProgress *progress, int part) {
    Names names = {0};
    Path place = folder_part(folder, part);
    if (!folder->resumable)
        TRY(path_remove(record_path(folder).text));
    Status status = folder_list(place.text, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        int64_t number = shard_number(names.items[i]);
        if (strcmp(names.items[i], HOLDOUT_FOLDER) == 0 && progress->shards[PART_HOLDOUT] > 0)
            status = tidy(folder, progress, PART_HOLDOUT);
        else if (number >= 0 ? number >= progress->shards[part]
                             : strcmp(names.items[i], RECORD_NAME) != 0)
            status = path_remove(path_join(place.text, names.items[i]).text);
    }
    names_free(&names);
    return status;
}

static Status take_lock(Folder *folder) {
    const char *partial = folder->draft.partial.text;
    TRY(folder_create(partial));
    int descriptor = open(partial, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(ERROR_SYSTEM, "cannot open %s", partial);
    if (file_lock(descriptor, true) == LOCK_BUSY) {
        close(descriptor);
        return fail(ERROR_INPUT, "another prepare is writing %s; wait for it", folder->out);
    }
    folder->lock = descriptor;
    return OK;
}

Status folder_open(const char *out, const Names *inputs, uint64_t settings, bool may_skip,
                   Folder *folder, PrepareProgress *progress) {
    *progress = (PrepareProgress){0};
    *folder = (Folder){.out = out,
                       .draft = {path_absolute(out), draft_partial_path(out)},
                       .lock = -1,
                       .identities = identify(inputs, settings),
                       .input_count = inputs->count};
    TRY(list_output(out, "", &folder->old));
    TRY(check_output(out, &folder->old));
    TRY(take_lock(folder));
    folder->resumable = read_record(folder, may_skip, progress);
    return tidy(folder, progress, PART_TRAINING);
}

static bool same_content(const char *one, const char *other) {
    File a = {0}, b = {0};
    char left[BLOCK], right[BLOCK];
    bool same = file_open(one, &a) == OK && file_open(other, &b) == OK && a.bytes == b.bytes;
    for (int64_t at = 0; same && at < a.bytes; at += BLOCK) {
        int64_t bytes = min64(BLOCK, a.bytes - at);
        same = file_read(&a, at, left, bytes) == OK && file_read(&b, at, right, bytes) == OK &&
               memcmp(left, right, (size_t)bytes) == 0;
    }
    file_close(&a);
    file_close(&b);
    return same;
}

static bool repeats(const Draft *draft, const Names *old) {
    Names fresh = {0};
    bool same = list_output(draft->partial.text, "", &fresh) == OK && fresh.count == old->count;
    for (int i = 0; same && i < old->count; i++)
        same = same_content(path_join(draft->partial.text, old->items[i]).text,
                            path_join(draft->target.text, old->items[i]).text);
    names_free(&fresh);
    return same;
}

Status folder_publish(Folder *folder, bool overwrite) {
    names_free(&folder->old);
    TRY(list_output(folder->out, "", &folder->old)); /* hours may have passed */
    TRY(check_output(folder->out, &folder->old));
    folder->resumable = false;
    TRY(path_remove(record_path(folder).text));
    if (folder->old.count == 0 || overwrite)
        return draft_publish(&folder->draft);
    if (repeats(&folder->draft, &folder->old))
        return OK;
    return fail(ERROR_INPUT,
                "--out %s holds other shards, which a run may depend on; give another folder, or "
                "--overwrite",
                folder->out);
}

void folder_close(Folder *folder) {
    if (folder->lock >= 0 && !folder->resumable)
        draft_discard(&folder->draft);
    if (folder->lock >= 0)
        close(folder->lock);
    names_free(&folder->old);
    free(folder->identities);
}
