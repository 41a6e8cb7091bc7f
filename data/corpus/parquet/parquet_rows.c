#include "data/corpus/parquet/parquet_rows.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"
#include "data/corpus/parquet/arrow_program.h"

enum { PATIENCE_SECONDS = 600, SCHEMA_BYTES = 4096 };
#define MAX_REPLY_BYTES (256 * MIB)

/* A signal to the whole job must leave it running, so that the run can reach a checkpoint. */
static int spawn(char *const *arguments, int socket, pid_t *process) {
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
    int error = posix_spawn(process, arguments[0], &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return error;
}

static Status start(ParquetRows *table, const char *const *names) {
    Path program = arrow_program();
    const char *arguments[MAX_PARQUET_COLUMNS + 3] = {program.text, PARQUET_ROWS_COMMAND};
    for (int i = 0; names[i]; i++)
        arguments[2 + i] = names[i];
    if (!path_exists(program.text))
        return fail(ERROR_INPUT, "this build reads no Parquet files; build again after "
                                 "scripts/install-deps.sh");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot start %s", program.text);
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    int error = spawn((char *const *)arguments, ends[1], &table->process);
    close(ends[1]);
    table->socket = ends[0];
    if (!error)
        return OK;
    close(ends[0]);
    table->process = 0;
    errno = error;
    return fail_errno(ERROR_SYSTEM, "cannot start %s", program.text);
}

/* Gives its wait status. */
static int stop(ParquetRows *table) {
    int result = 0;
    if (table->process <= 0)
        return result;
    kill(table->process, SIGKILL);
    while (waitpid(table->process, &result, 0) < 0 && errno == EINTR) {
    }
    close(table->socket);
    table->process = 0;
    return result;
}

static Status explain_silence(ParquetRows *table, bool timed_out) {
    int result = stop(table);
    if (timed_out)
        return fail(ERROR_TIMEOUT, "it was not read within %d seconds", PATIENCE_SECONDS);
    return WIFSIGNALED(result)
               ? arrow_program_died(WTERMSIG(result))
               : fail(ERROR_SYSTEM, "tessera-arrow ended with status %d", WEXITSTATUS(result));
}

static Status receive(ParquetRows *table, void *data, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = recv(table->socket, (char *)data + done, (size_t)(bytes - done), 0);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            return explain_silence(table, got < 0 && errno == EAGAIN);
    }
    return OK;
}

/* A request is far smaller than the socket's buffer, which is empty. */
static Status ask(ParquetRows *table, const char *path, int64_t first, int64_t count,
                  ParquetReply *reply) {
    ParquetRequest request = {first, count, (int64_t)strlen(path)};
    struct iovec parts[] = {{&request, sizeof request}, {(char *)path, strlen(path)}};
    if (sendmsg(table->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL) <
        0)
        return explain_silence(table, false);
    TRY(receive(table, reply, sizeof *reply));
    if (reply->bytes > MAX_REPLY_BYTES) {
        stop(table);
        return fail(ERROR_INPUT, "the %lld rows from row %lld on are too large to be examples",
                    (long long)count, (long long)first);
    }
    table->reply = memory_resize(table->reply, reply->bytes + 1, 1);
    table->reply[reply->bytes] = '\0';
    return receive(table, table->reply, reply->bytes);
}

/* Gives where the next column begins. */
static const char *take_column(const char *at, int64_t count, ParquetColumn *column) {
    int64_t kind;
    memcpy(&kind, at, sizeof kind);
    at += sizeof kind;
    column->kind = (ColumnKind)kind;
    column->cells = memory_resize(column->cells, count + 1, sizeof *column->cells);
    for (int64_t row = 0; row < count && (kind == COLUMN_OF_INTEGERS || kind == COLUMN_OF_BYTES);
         row++) {
        CellHeader header;
        memcpy(&header, at, sizeof header);
        at += sizeof header;
        column->cells[row] = (ParquetCell){header.is_null, header.value, at};
        at += kind == COLUMN_OF_BYTES ? header.value : 0;
    }
    return at;
}

Status parquet_rows_read(ParquetRows *table, const char *path, const char *const *names,
                         int64_t first, int64_t count) {
    ParquetReply reply = {0};
    if (table->process == 0)
        TRY(start(table, names));
    TRY(ask(table, path, first, count, &reply));
    if (reply.failed)
        return fail(ERROR_INPUT, "the table is cut short or damaged: %.1000s", table->reply);
    table->rows = reply.rows_in_file;
    const char *at = table->reply;
    for (int i = 0; names[i]; i++)
        at = take_column(at, count, &table->columns[i]);
    table->others = at;
    return OK;
}

void parquet_rows_close(ParquetRows *table) {
    stop(table);
    free(table->reply);
    for (int i = 0; i < MAX_PARQUET_COLUMNS; i++)
        free(table->columns[i].cells);
    *table = (ParquetRows){0};
}

/* A file ends with its footer, the footer's size and PAR1. The footer begins with the schema, in
 * which a name of under 128 bytes follows a byte with its length. */
bool parquet_names_column(const char *path, const char *name) {
    struct {
        uint32_t footer_bytes;
        char magic[4];
    } tail;
    char schema[SCHEMA_BYTES];
    File file = {0};
    int64_t bytes = 0;
    if (file_open(path, &file) == OK && file.bytes > (int64_t)sizeof tail &&
        file_read(&file, file.bytes - (int64_t)sizeof tail, &tail, sizeof tail) == OK &&
        memcmp(tail.magic, "PAR1", sizeof tail.magic) == 0) {
        int64_t footer = file.bytes - (int64_t)sizeof tail - tail.footer_bytes;
        bytes = min64(tail.footer_bytes, sizeof schema);
        if (footer < 0 || file_read(&file, footer, schema, bytes) != OK)
            bytes = 0;
    }
    file_close(&file);
    Path spelt = path_format("%c%s", (char)strlen(name), name);
    return bytes > 0 && memmem(schema, (size_t)bytes, spelt.text, strlen(spelt.text)) != NULL;
}
