#include "data/corpus/columnar.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "data/corpus/frame_rows.h"
#include "data/corpus/json/field_names.h"
#include "data/corpus/parquet/arrow_program.h"

enum { EXIT_BAD_TABLE = 2, EXIT_NO_CONTENT = 3 };

typedef struct {
    pid_t process; /* 0 once it has been waited for */
    int rows, errors;
} Helper;

static Status suggest_pipe(const char *format, bool is_file, const Feed *feed) {
    const char *name = feed->source.name.text;
    const char *batches = strcmp(format, COLUMNAR_PARQUET) == 0
                              ? "q.ParquetFile(sys.argv[1]).iter_batches(1024)"
                          : strcmp(format, COLUMNAR_ARROW_FILE) == 0
                              ? "a.ipc.open_file(a.memory_map(sys.argv[1])).read_all().to_batches()"
                              : "a.ipc.open_stream(sys.argv[1])";
    return fail(ERROR_INPUT,
                "%s: this build reads no Parquet or Arrow files. Build again after "
                "scripts/install-deps.sh, or with pyarrow run: python3 -c 'import json, sys, "
                "pyarrow as a, pyarrow.parquet as q; sys.stdout.writelines(json.dumps(r, "
                "default=str) + \"\\n\" for b in %s for r in b.to_pylist())' %s | tessera prepare "
                "- %s",
                name, batches, is_file ? shell_quoted(name).text : "FILE", feed->pipe_flags);
}

static Status hold_in_memory(Stream *stream, File *held) {
    int descriptor = memfd_create("table", MFD_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(ERROR_SYSTEM, "cannot hold it in memory");
    *held = (File){descriptor, .path = memory_format("memory")};
    while (stream_fill(stream, 1)) {
        if (held->bytes > MAX_HELD_TABLE_BYTES)
            return fail(ERROR_INPUT,
                        "a table from an archive or a pipe may have at most %s; unpack it first",
                        figure_bytes(MAX_HELD_TABLE_BYTES).text);
        TRY(file_append(held, stream->data, stream->bytes));
        stream_take(stream, stream->bytes);
    }
    return stream_status(stream);
}

/* With a NULL after them. */
static Names list_arguments(const char *program, const char *format, const Columns *columns) {
    Names arguments = {0};
    names_add(&arguments, program);
    names_add(&arguments, format);
    columns_list_content(columns, &arguments);
    names_add(&arguments, "--");
    for (const char *const *name = row_companions; *name; name++)
        names_add(&arguments, *name);
    for (int i = 0; i < columns->count; i++)
        names_add(&arguments, columns->columns[i]);
    names_add(&arguments, "--");
    for (const char *const *name = row_attachments; *name; name++)
        names_add(&arguments, *name);
    APPEND(arguments.items, arguments.count) = NULL;
    return arguments;
}

static Status start(char *const *arguments, int table, Helper *helper) {
    const char *program = arguments[0];
    int ends[2];
    helper->errors = memfd_create("errors", MFD_CLOEXEC);
    if (helper->errors < 0 || lseek(table, 0, SEEK_SET) != 0 || pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot start %s", program);
    helper->rows = ends[0];
    fcntl(helper->rows, F_SETPIPE_SZ, (int)MIB);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, table, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, helper->errors, STDERR_FILENO);
    int error = posix_spawn(&helper->process, program, &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    errno = error;
    return error ? fail_errno(ERROR_SYSTEM, "cannot start %s", program) : OK;
}

/* Each line after the first is 't' or 'c', for text or a chat, and the name of such a column. */
static Status refuse_with_advice(char *lines) {
    Names texts = {0}, chats = {0};
    const char *reason = strsep(&lines, "\n");
    for (char *line; (line = strsep(&lines, "\n")) && *line;)
        names_add(*line == 't' ? &texts : &chats, line + 1);
    Path advice = columns_advice(&texts, &chats);
    names_free(&texts);
    names_free(&chats);
    return fail(ERROR_INPUT, "%s. %s", reason, advice.text);
}

static Status finish(Helper *helper) {
    int result = -1;
    while (waitpid(helper->process, &result, 0) < 0 && errno == EINTR) {
    }
    helper->process = 0;
    if (result == 0)
        return OK;
    char reason[2048] = {0};
    bool explained = pread(helper->errors, reason, sizeof reason - 1, 0) > 0;
    if (explained && WIFEXITED(result) && WEXITSTATUS(result) == EXIT_NO_CONTENT)
        return refuse_with_advice(reason);
    reason[strcspn(reason, "\n")] = '\0';
    if (WIFSIGNALED(result))
        return arrow_program_died(WTERMSIG(result));
    return fail(WEXITSTATUS(result) == EXIT_BAD_TABLE ? ERROR_INPUT : ERROR_SYSTEM, "%s", reason);
}

static Status pull_rows(void *context, char *data, int64_t room, int64_t *got) {
    Helper *helper = context;
    TRY(stream_pull_descriptor(&helper->rows, data, room, got));
    return *got == 0 ? finish(helper) : OK;
}

Status columnar_read(const char *format, Stream *stream, int descriptor, Feed *feed) {
    Path program = arrow_program();
    if (!path_exists(program.text))
        return feed_stop(feed, suggest_pipe(format, descriptor >= 0, feed));
    Status status;
    File held = {0};
    Names arguments = list_arguments(program.text, format, feed->columns);
    Helper helper = {0, -1, -1};
    Stream rows = {.pull = pull_rows, .context = &helper};
    if (descriptor < 0)
        TRY_OR_DONE(error_context(hold_in_memory(stream, &held), "%s", feed->source.name.text));
    TRY_OR_DONE(start(arguments.items, descriptor < 0 ? held.descriptor : descriptor, &helper));
    status = frame_rows(&rows, feed);
done:
    if (helper.process > 0 && kill(helper.process, SIGKILL) == 0)
        waitpid(helper.process, NULL, 0);
    if (helper.rows >= 0)
        close(helper.rows);
    if (helper.errors >= 0)
        close(helper.errors);
    names_free(&arguments);
    stream_free(&rows);
    file_close(&held);
    return status;
}
