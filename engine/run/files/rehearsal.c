#include "engine/run/files/rehearsal.h"

#include "base/file.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/run/files/visibility.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/launch.h"

#define TAG "rehearsing a save"

static Path file_of(const char *folder, int rank) {
    return path_format("%s/rank-%d", folder, rank);
}

static Status write_part(const char *folder, int rank, uint64_t token) {
    if (!path_is_url(folder))
        TRY(folder_await(folder));
    return file_save(file_of(folder, rank).text, &token, sizeof token);
}

static Status read_part(const char *folder, int rank, uint64_t token) {
    File file;
    uint64_t found = 0;
    Status status = file_open(file_of(folder, rank).text, &file);
    if (status == OK)
        status = file_read(&file, 0, &found, sizeof found);
    file_close(&file);
    if (status == OK && found != token)
        status = fail(ERROR_SYSTEM, "it holds other bytes");
    return error_context(
        status, "all ranks must share the run's file system, and rank 0 cannot read rank %d's file",
        rank);
}

static Status commit(const char *folder, const char *renamed, int ranks, uint64_t token) {
    TRY(folder_sync(folder));
    if (path_is_url(folder))
        renamed = folder;
    else
        TRY(path_commit(folder, renamed));
    for (int rank = 0; rank < ranks; rank++)
        TRY(read_part(renamed, rank, token));
    return path_remove(renamed);
}

Status rehearse_save(Control *control, const char *checkpoints) {
    const Membership *self = control_membership(control);
    bool first = self->rank == 0;
    /* A name of its own, so that no host has a stale memory of it. */
    uint64_t token = launch_random_token();
    TRY(agree_broadcast(control, TAG, &token, sizeof token));
    Path name =
        path_format("%s/" REHEARSAL_PREFIX "%016llx", checkpoints, (unsigned long long)token);
    Path folder = path_format("%s.writing", name.text);

    Failure outcome;
    TRY(agree_on_outcome(control, TAG, first ? folder_create(folder.text) : OK, &outcome));
    if (outcome.status == OK)
        TRY(agree_on_outcome(control, TAG, write_part(folder.text, self->rank, token), &outcome));
    if (outcome.status == OK)
        TRY(agree_on_outcome(control, TAG,
                             first ? commit(folder.text, name.text, self->size, token) : OK,
                             &outcome));
    if (outcome.status == OK)
        return OK;
    if (first) {
        (void)path_remove(folder.text);
        (void)path_remove(name.text);
    }
    TRY(agree_to_go_on(control, TAG));
    return fail(ERROR_INPUT, "no checkpoint can be saved in %s: %s. Give another --checkpoint-dir",
                checkpoints, outcome.message);
}
