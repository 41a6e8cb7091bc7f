#include "checkpoint/sharded/saved_carried.h"

#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "bucket/copy.h"

#define MANIFEST_KEY "carried"

static Status checksum_of(const File *file, uint64_t *checksum) {
    Status status = OK;
    int64_t most = file_block_bytes(file);
    char *block = NEW(char, most);
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        TRY_OR_DONE(fail(ERROR_SYSTEM, "no memory for a checksum"));
    XXH3_64bits_reset(state);
    for (int64_t at = 0; at < file->bytes; at += most) {
        int64_t bytes = min64(most, file->bytes - at);
        TRY_OR_DONE(file_read(file, at, block, bytes));
        XXH3_64bits_update(state, block, (size_t)bytes);
    }
    *checksum = XXH3_64bits_digest(state);
done:
    XXH3_freeState(state);
    free(block);
    return status;
}

static Status open_file(const char *path, SavedCarried *saved) {
    TRY(weight_files_add(&saved->files, path));
    const char *name;
    json_t *entry;
    json_object_foreach(saved->files.tensors, name, entry) {
        TRY(error_context(carried_add(&saved->carried, &saved->files, &(Quantization){0}, name),
                          "%s: %.200s", path, name));
    }
    return OK;
}

static Status open_checked(const char *path, uint64_t wanted, SavedCarried *saved) {
    saved_carried_close(saved);
    TRY(open_file(path, saved));
    TRY(checksum_of(saved->files.files, &saved->checksum));
    return saved->checksum == wanted
               ? OK
               : fail(ERROR_INPUT, "%s is damaged or was edited: it fails its checksum", path);
}

Status saved_carried_open(const Checkpoint *checkpoint, SavedCarried *saved) {
    const json_t *listing = json_present(checkpoint->manifest, MANIFEST_KEY);
    const char *folder = checkpoint->folder.text;
    uint64_t checksum;
    *saved = (SavedCarried){0};
    if (!listing)
        return OK;
    TRY(error_context(json_need_hex(listing, "checksum", &checksum), "%s", folder));
    Status status;
    int tries = 0;
    do
        status = open_checked(path_join(folder, CARRIED_NAME).text, checksum, saved);
    while (remote_read_again(folder, status, &tries));
    return status;
}

static Status append(void *file, const void *data, int64_t bytes) {
    return file_append(file, data, bytes);
}

static Status write_once(const Carried *carried, const char *path) {
    Status status;
    File file = {0};
    SafetensorsHeader header = {0};
    for (const CarriedTensor *tensor = carried->tensors; tensor < carried->tensors + carried->count;
         tensor++)
        safetensors_add_entry(&header, tensor->name, tensor->entry, tensor->bytes);
    int64_t bytes;
    char *text = safetensors_finish(&header, &bytes);
    TRY_OR_DONE(file_create(path, &file));
    file_expect(&file, bytes + header.data_bytes);
    TRY_OR_DONE(file_append(&file, text, bytes));
    for (int i = 0; i < carried->count; i++)
        TRY_OR_DONE(carried_copy(carried, i, append, &file));
    status = file_finish(&file);
done:
    file_close(&file);
    free(text);
    return status;
}

static Status write_file(const Carried *carried, const char *path) {
    Status status;
    int tries = 0;
    do
        status = write_once(carried, path);
    while (remote_write_again(&status, &tries));
    return status;
}

/* The file is open, so it can be written again even if the user has deleted it. The same tensors
 * give the same bytes. */
static Status duplicate(const SavedCarried *saved, const char *to) {
    const char *from = saved->files.files->path;
    bool shared = path_is_url(from) ? path_is_url(to) && copy_object(from, to) == OK
                                    : !path_is_url(to) && link(from, to) == 0;
    return shared ? OK : write_file(&saved->carried, to);
}

/* An earlier launch's is removed, not written over, because checkpoints are links to it. */
static Status clear_place(const char *checkpoints, Path *path) {
    *path = path_join(checkpoints, "." CARRIED_NAME);
    TRY(folder_create(checkpoints));
    return path_is_url(path->text) ? OK : path_remove(path->text);
}

Status saved_carried_write(const Carried *carried, const char *checkpoints, SavedCarried *saved) {
    Path path;
    *saved = (SavedCarried){0};
    TRY(clear_place(checkpoints, &path));
    TRY(write_file(carried, path.text));
    TRY(open_file(path.text, saved));
    return checksum_of(saved->files.files, &saved->checksum);
}

Status saved_carried_adopt(const SavedCarried *other, const char *checkpoints,
                           SavedCarried *saved) {
    Path path;
    *saved = (SavedCarried){.checksum = other->checksum};
    TRY(clear_place(checkpoints, &path));
    TRY(duplicate(other, path.text));
    return open_file(path.text, saved);
}

void saved_carried_close(SavedCarried *saved) {
    carried_free(&saved->carried);
    weight_files_close(&saved->files);
}

Status saved_carried_save(const SavedCarried *saved, const char *folder, json_t *description) {
    if (saved->carried.count == 0)
        return OK;
    json_object_set_new(description, MANIFEST_KEY,
                        json_pack("{s:I, s:o}", "bytes", (json_int_t)saved->files.files->bytes,
                                  "checksum", json_hex(saved->checksum)));
    return duplicate(saved, path_join(folder, CARRIED_NAME).text);
}

Status saved_carried_verify(const Checkpoint *checkpoint) {
    SavedCarried saved;
    Status status = saved_carried_open(checkpoint, &saved);
    saved_carried_close(&saved);
    return status;
}
