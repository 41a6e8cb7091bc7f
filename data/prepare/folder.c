#include "data/prepare/folder.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/output/place.h"
#include "base/output/stamp.h"
#include "data/formats/shard_writer.h"
#include "data/prepare/note.h"
#include "data/selection/corpus_files.h"
#include "data/tokenizer/files.h"

#define RECORD_NAME "progress"
#define PARTIAL_SUFFIX ".partial"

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
        else if (!draft_ignores(name.text))
            names_add(found, name.text);
    }
    names_free(&names);
    return status;
}

static bool is_shard(const char *name) {
    return shard_number(path_name(name).text) >= 0;
}

static bool is_own_name(const char *name) {
    const char *inner = strstr(name, TOKENIZER_FOLDER "/");
    return inner ? tokenizer_file_is_known(inner + strlen(TOKENIZER_FOLDER "/"))
                 : is_shard(name) || strcmp(name, NOTE_NAME) == 0;
}

/* A tokenizer with no shard beside it is the user's own. Free `found` even if this fails. */
static Status check_output(const char *out, Names *found) {
    TRY(list_output(out, "", found));
    bool has_shards = false;
    for (int i = 0; i < found->count; i++)
        has_shards |= shard_number(found->items[i]) >= 0;
    for (int i = 0; i < found->count; i++)
        if (!has_shards || !is_own_name(found->items[i]) ||
            path_is_folder(path_join(out, found->items[i]).text))
            return fail(
                ERROR_INPUT,
                "--out %s holds %s, which prepare did not write; give a new or empty folder", out,
                found->items[i]);
    return OK;
}

/* The name beside `out` is one that a user or another program could have taken. */
static Status check_draft(const char *out) {
    Path draft = place_beside(out, PARTIAL_SUFFIX);
    Names found = {0};
    Status status = list_output(draft.text, "", &found);
    for (int i = 0; i < found.count && status == OK; i++) {
        const char *name = found.items[i];
        if (!is_own_name(name) && strcmp(name, RECORD_NAME) != 0 &&
            strcmp(name, RECORD_NAME ".new") != 0 && strcmp(name, "." NOTE_NAME ".partial") != 0)
            status =
                fail(ERROR_INPUT,
                     "%s holds %s, which prepare did not write; move it, or give another --out",
                     draft.text, name);
    }
    names_free(&found);
    return status;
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

/* Shards that are only to be confirmed may be read-only. */
static Status check_place(const char *out, bool overwrite) {
    Names old = {0};
    Status status = draft_check_whole(out) == OK ? OK : draft_settle(out, PARTIAL_SUFFIX);
    if (status == OK)
        status = check_output(out, &old);
    if (status == OK && (overwrite || old.count == 0))
        status = error_context(place_check(out, true), "--out");
    names_free(&old);
    return status;
}

Status folder_open(const char *out, const Names *inputs, uint64_t settings, bool may_skip,
                   bool overwrite, Folder *folder, PrepareProgress *progress) {
    *progress = (PrepareProgress){0};
    *folder = (Folder){.out = out,
                       .overwrite = overwrite,
                       .identities = identify(inputs, settings),
                       .input_count = inputs->count};
    TRY(check_draft(out));
    TRY(check_place(out, overwrite));
    TRY(draft_open(out, PARTIAL_SUFFIX, "prepare", &folder->draft));
    folder->resumable = read_record(folder, may_skip, progress);
    return tidy(folder, progress, PART_TRAINING);
}

static bool is_repeated(const Draft *draft, const char *name) {
    return files_are_equal(path_join(draft->partial.text, name).text,
                           path_join(draft->target.text, name).text);
}

static bool repeats(const Draft *draft, const Names *old, const Names *fresh) {
    bool same = fresh->count == old->count;
    for (int i = 0; same && i < old->count; i++)
        same = is_repeated(draft, old->items[i]);
    return same;
}

/* Shards are too large to read again, and say who wrote them. */
static json_t *small_files(const char *folder, const Names *names) {
    json_t *files = json_object();
    for (int i = 0; i < names->count; i++)
        if (!is_shard(names->items[i]))
            inventory_add(files, folder, names->items[i]);
    return files;
}

static void plan_retiring(Draft *draft, const Names *old, const json_t *fresh, bool is_input) {
    json_t *stamp = is_input ? NULL : stamp_read(draft->target.text),
           *present = small_files(draft->target.text, old);
    for (int i = 0; i < old->count; i++) {
        const char *name = old->items[i];
        bool ours = is_shard(name)
                        ? shard_is_ours(path_join(draft->target.text, name).text)
                        : inventory_agrees(present, fresh, name) ||
                              inventory_agrees(present, json_object_get(stamp, STAMP_FILES), name);
        draft_retire(draft, name, ours ? FATE_DELETE : FATE_SET_ASIDE);
    }
    json_decref(stamp);
    json_decref(present);
}

static Status replace(Draft *draft, const Names *old, const Names *fresh, const char *tokenizer) {
    json_t *files = small_files(draft->partial.text, fresh);
    plan_retiring(draft, old, files, tokenizer && place_holds(draft->target.text, tokenizer));
    for (int i = 0; i < fresh->count; i++)
        draft_install(draft, fresh->items[i]);
    Status status = draft_publish(draft);
    if (status == OK)
        stamp_write(draft->target.text, json_pack("{s:O}", STAMP_FILES, files));
    json_decref(files);
    return status;
}

Status folder_publish(Folder *folder, const char *tokenizer) {
    Status status;
    Names old = {0}, fresh = {0};
    TRY_OR_DONE(check_output(folder->out, &old)); /* hours may have passed */
    folder->resumable = false;
    TRY_OR_DONE(path_remove(record_path(folder).text));
    TRY_OR_DONE(list_output(folder->draft.partial.text, "", &fresh));
    if (old.count == 0 || folder->overwrite)
        status = replace(&folder->draft, &old, &fresh, tokenizer);
    else if (!repeats(&folder->draft, &old, &fresh))
        status = fail(ERROR_INPUT,
                      "--out %s holds other shards, which a run may depend on; give another "
                      "folder, or --overwrite",
                      folder->out);
done:
    names_free(&old);
    names_free(&fresh);
    return status;
}

void folder_close(Folder *folder) {
    draft_close(&folder->draft, folder->resumable);
    free(folder->identities);
}
