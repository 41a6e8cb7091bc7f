#include "engine/run/data/scratch_data.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shard/cluster/agreement.h"

/* Shards are opened again by their paths, so they cannot be unlinked ahead. In a session of its
 * own, the cleaner outlives a signal to the command's process group. */
static Status start_cleaner(ScratchData *data) {
    char *arguments[] = {"sh", "-c", "trap '' HUP INT TERM; read -r line; rm -rf -- \"$0\"",
                         data->folder.text, NULL};
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot make a pipe");
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    int error = posix_spawn(&data->cleaner, "/bin/sh", &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close(ends[0]);
    data->lifeline = ends[1];
    if (!error)
        return OK;
    close(ends[1]);
    data->cleaner = 0;
    errno = error;
    return fail_errno(ERROR_SYSTEM, "cannot start /bin/sh");
}

static Status make_folder(ScratchData *data) {
    const char *place = getenv("TMPDIR");
    Path folder = path_join(place && *place ? place : "/tmp", "tessera-XXXXXX");
    if (!mkdtemp(folder.text))
        return fail_errno(ERROR_SYSTEM, "cannot make a folder for the tokens in %s (set TMPDIR)",
                          path_parent(folder.text).text);
    data->folder = folder;
    return start_cleaner(data);
}

Status scratch_data_refuse_flags(const PreparingSettings *preparing) {
    if (preparing->added_tokens.count > 0)
        return fail(ERROR_INPUT, "--add-token has no effect: there is no text to tokenize");
    return row_flags_check(&preparing->rows, 0);
}

Status scratch_data_open(const ScratchRequest *request, const Names *names, ScratchData *data) {
    const Membership *self = request->control ? control_membership(request->control) : NULL;
    DataOwner owner = {.control = request->control,
                       .model = request->model,
                       .every_rank = self && !self->one_host,
                       .folder = data->folder.text};
    PreparingSettings preparing = *request->preparing;
    Inputs inputs = {.settings = &preparing,
                     .deciding = &(Names){0},
                     .owner = &owner,
                     .hints = request->hints,
                     .several = names->count > 1};
    bool has_corpus = false;
    *data = (ScratchData){0};
    for (int i = 0; i < names->count; i++)
        has_corpus |= inputs_is_corpus(names->items[i], request->hints, request->model);
    if (!has_corpus)
        failure_keep(&data->idle_flag, scratch_data_refuse_flags(request->preparing));
    else if (!self || self->rank == 0 || owner.every_rank)
        TRY(make_folder(data));
    if (request->model && request->model->kind == SOURCE_CHECKPOINT)
        TRY(reading_record_from_json(source_checkpoint(request->model)->manifest, &owner.record));
    owner.record.tables_as_text = false;
    if (owner.every_rank)
        TRY(agree_broadcast(owner.control, "the date", &preparing.rows.chat.date,
                            sizeof(ChatDate)));
    for (int i = 0; i < names->count; i++)
        TRY(inputs_locate(&inputs, names->items[i], request->reading, &data->paths));
    failure_keep(&data->idle_flag, inputs_finish(&inputs, &(ReadingRecord){0}));
    return OK;
}

void scratch_data_close(ScratchData *data) {
    if (data->folder.text[0])
        (void)path_remove(data->folder.text);
    if (data->cleaner) {
        close(data->lifeline);
        waitpid(data->cleaner, NULL, 0);
    }
    names_free(&data->paths);
    *data = (ScratchData){0};
}

Status scratch_data_finish(const ScratchData *data, const Names *names, Dataset *datasets) {
    for (int i = 0; i < names->count; i++) {
        free(datasets[i].name);
        datasets[i].name = memory_format("%s", names->items[i]);
    }
    return failure_raise(&data->idle_flag);
}
