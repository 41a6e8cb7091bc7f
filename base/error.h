/* The one way to fail.
 *
 * A function returns a Status. Where it fails it calls fail(), which keeps a message for the
 * calling thread; callers add context on the way up with error_context(), and main() prints the
 * message once. A message names the cause and, where there is one, the remedy.
 */
#pragma once

#include <stdbool.h>

/* Whose fault a failure is. */
typedef enum {
    OK = 0,
    ERROR_INPUT,       /* the user's flags or files: exit status 2 */
    ERROR_SYSTEM,      /* the operating system: disk, memory, network */
    ERROR_UPLOAD_LOST, /* a bucket's server forgot the parts that it had taken */
    ERROR_DEVICE,      /* the device or one of its libraries */
    ERROR_PEER,        /* another rank died */
    ERROR_TIMEOUT,     /* a wait passed its deadline */
    ERROR_INTERRUPTED, /* nobody's: a signal came before there was anything to save */
} Status;

enum { ERROR_MESSAGE_BYTES = 4096 };

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

void error_set(const char *format, ...) PRINTF_LIKE(1);
void error_set_errno(const char *format, ...) PRINTF_LIKE(1);

/* Set this thread's message and yield `status`; fail_errno appends ": " and errno's text. They are
 * macros so that compilers and analysers see which status comes back. */
#define fail(status, ...) (error_set(__VA_ARGS__), (status))
#define fail_errno(status, ...) (error_set_errno(__VA_ARGS__), (status))

/* Puts "context: " before this thread's message unless `status` is OK, and returns `status`. */
Status error_context(Status status, const char *format, ...) PRINTF_LIKE(2);

const char *error_message(void);

enum { EXIT_INTERRUPTED = 75 };

static inline int error_exit_status(Status status) {
    if (status == ERROR_INTERRUPTED)
        return EXIT_INTERRUPTED;
    return status == OK ? 0 : status == ERROR_INPUT ? 2 : 1;
}

/* A failure kept to be raised later or on another thread. */
typedef struct {
    Status status;
    char message[ERROR_MESSAGE_BYTES];
} Failure;

/* Stores `status` with this thread's message, unless `failure` already holds one. */
void failure_keep(Failure *failure, Status status);
/* Makes the stored message this thread's and returns the stored status, which may be OK. */
Status failure_raise(const Failure *failure);

/* Returns from the function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status try_status = (call);                                                                \
        if (try_status != OK)                                                                      \
            return try_status;                                                                     \
    } while (0)

/* Sets the function's `status` and jumps to its `done` label if `call` fails. */
#define TRY_OR_DONE(call)                                                                          \
    do {                                                                                           \
        status = (call);                                                                           \
        if (status != OK)                                                                          \
            goto done;                                                                             \
    } while (0)
