/* --nproc: the ranks as children of a parent that only passes signals on and collects statuses. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "shard/cluster/launch.h"
#include "shard/cluster/net.h"
#include "shard/cluster/signals.h"

/* After one rank has failed, the others get this long to end by themselves. */
static const double GRACE_SECONDS = 6;
enum { EXIT_QUIT = 130 };

typedef struct {
    pid_t *children; /* 0 once collected */
    int first_rank, count, running;
    int exit_status;
    double kill_at; /* 0 until a rank fails */
    bool killed;
    int crashed_rank, crash_signal;
} Family;

static void signal_all(const Family *family, int number) {
    for (int rank = 0; rank < family->count; rank++)
        if (family->children[rank] > 0)
            kill(family->children[rank], number);
}

static void collect(Family *family) {
    int status;
    for (int rank = 0; rank < family->count; rank++) {
        if (family->children[rank] <= 0 || waitpid(family->children[rank], &status, WNOHANG) <= 0)
            continue;
        family->children[rank] = 0;
        family->running--;
        int code = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
        if (WIFSIGNALED(status) && !family->killed && !family->crash_signal) {
            family->crashed_rank = family->first_rank + rank;
            family->crash_signal = WTERMSIG(status);
        }
        if (code != 0 && !family->kill_at)
            family->exit_status = code;
        /* The others have not heard of it if it came before the ranks met. */
        if (code == EXIT_INTERRUPTED)
            signal_all(family, SIGTERM);
        if (code != 0 && code != EXIT_INTERRUPTED && !family->kill_at)
            family->kill_at = clock_now() + GRACE_SECONDS;
    }
}

static int supervise(Family *family, const sigset_t *signals) {
    int interrupts = 0;
    while (family->running > 0) {
        int number = sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = 200000000});
        if (number == SIGINT && ++interrupts > 1) {
            family->exit_status = EXIT_QUIT;
            family->kill_at = clock_now() - 1;
        } else if (number > 0 && number != SIGCHLD) {
            /* A terminal sends SIGINT to the ranks too, and a second one would make them quit. */
            signal_all(family, number == SIGINT ? SIGTERM : number);
        }
        collect(family);
        if (family->kill_at && clock_now() > family->kill_at && !family->killed) {
            family->killed = true;
            signal_all(family, SIGKILL);
        }
    }
    if (family->crash_signal)
        log_info("rank %d was ended by signal %d (%s)", family->crashed_rank, family->crash_signal,
                 strsignal(family->crash_signal));
    return family->exit_status;
}

/* `launch` is that of the first. */
static Status start_children(int ranks, Launch *launch) {
    sigset_t signals, before;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    signals_add_to(&signals);
    sigprocmask(SIG_BLOCK, &signals, &before);
    signal(SIGCHLD, SIG_DFL);

    Family family = {.children = NEW(pid_t, ranks),
                     .first_rank = launch->rank,
                     .count = ranks,
                     .running = ranks};
    pid_t parent = getpid();
    for (int rank = 0; rank < ranks; rank++) {
        pid_t child = family.children[rank] = fork();
        if (child > 0)
            continue;
        Status status = child < 0 ? fail_errno(ERROR_SYSTEM, "cannot start rank %d", rank) : OK;
        if (child < 0)
            signal_all(&family, SIGKILL);
        free(family.children);
        TRY(status);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent)
            _exit(1);
        sigprocmask(SIG_SETMASK, &before, NULL);
        launch->rank += rank;
        launch->local_rank = rank;
        if (rank > 0)
            net_close(&launch->listener);
        return OK;
    }
    net_close(&launch->listener);
    _exit(supervise(&family, &signals));
}

Status launch_local_ranks(int ranks, Launch *launch) {
    *launch = (Launch){.launcher = "--nproc",
                       .size = ranks,
                       .local_size = ranks,
                       .host = "127.0.0.1",
                       .token = launch_random_token()};
    TRY(net_listen(launch->host, 0, &launch->listener));
    launch->port = net_port(launch->listener);
    return start_children(ranks, launch);
}

Status launch_host_ranks(int ranks, Launch *launch) {
    if (launch->size > MAX_RANKS / ranks)
        return fail(ERROR_INPUT, "%d hosts of %d ranks are over the limit of %d ranks",
                    launch->size, ranks, MAX_RANKS);
    launch->rank *= ranks;
    launch->size *= ranks;
    launch->local_size = ranks;
    return start_children(ranks, launch);
}
