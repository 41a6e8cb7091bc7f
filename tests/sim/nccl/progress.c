/* Keeps operations moving.
 *
 * A lazy stream runs only what is asked of it, and a peer asks by starting an operation. The host
 * answers while it waits for the GPU. A real GPU also works while the host waits for something
 * else, so a thread answers whenever the host has left the GPU alone for a few milliseconds.
 */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "tests/sim/nccl/communicator.h"

enum { MAX_WATCHED = 1024, SLEEP_MILLISECONDS = 2, IDLE_MICROSECONDS = 4000 };

static bool is_healthy(ncclComm_t communicator) {
    return communicator->phase != SIM_CLOSED && !communicator->error;
}

static int add_watch(struct pollfd *watched, int count, int socket, int events) {
    if (socket >= 0 && events && count < MAX_WATCHED)
        watched[count++] = (struct pollfd){socket, (short)events, 0};
    return count;
}

/* Adds the sockets on which the communicator's oldest operation can make progress. Until that has
 * started it is all of them: a peer that takes no part in it may wait for one behind it. */
static int watch(ncclComm_t communicator, struct pollfd *watched, int count) {
    const SimOperation *operation = communicator->head;
    if (!is_healthy(communicator) || !operation || (operation->awaited && !operation->started))
        return count;
    for (int rank = 0; !operation->started && rank < communicator->size; rank++) {
        const SimLink *link = &communicator->links[rank];
        count = add_watch(watched, count, link->socket, POLLIN);
        count = add_watch(watched, count, link->sends.socket, POLLIN);
        count = add_watch(watched, count, link->receives.socket, POLLIN);
    }
    for (int i = 0; operation->started && i < operation->transfer_count; i++) {
        const SimTransfer *transfer = &operation->transfers[i];
        if (transfer->socket && sim_transfer_has_turn(operation, i))
            count = add_watch(watched, count, *transfer->socket,
                              (sim_message_is_over(&transfer->in) ? 0 : POLLIN) |
                                  (sim_message_is_over(&transfer->out) ? 0 : POLLOUT));
    }
    return count;
}

static bool serve(void) {
    uint64_t before = sim_activity;
    for (ncclComm_t communicator = sim_communicators; communicator;
         communicator = communicator->next) {
        if (communicator->phase == SIM_CONNECTING && !communicator->error)
            sim_links_connect(communicator);
        if (communicator->phase == SIM_QUEUEING)
            sim_links_connect_channels(communicator);
        SimOperation *operation = communicator->head;
        if (!is_healthy(communicator) || !operation)
            continue;
        struct pollfd watched[MAX_WATCHED];
        if (!operation->started && !operation->awaited)
            operation->awaited = poll(watched, watch(communicator, watched, 0), 0) > 0;
        if (operation->started || operation->awaited)
            sim_point_pull(operation->end);
    }
    return sim_activity != before;
}

static bool sleep_for_news(void) {
    struct pollfd watched[MAX_WATCHED];
    int count = 0;
    bool running = false, stuck = false;
    for (ncclComm_t communicator = sim_communicators; communicator;
         communicator = communicator->next) {
        count = watch(communicator, watched, count);
        if (communicator->head && communicator->phase != SIM_CLOSED) {
            stuck |= communicator->error != ncclSuccess;
            running |= !communicator->error && communicator->head->started;
        }
    }
    poll(watched, count, SLEEP_MILLISECONDS);
    return running || !stuck;
}

static void *serve_while_host_is_away(void *unused) {
    for (uint64_t seen = 0;; usleep(IDLE_MICROSECONDS)) {
        SIM_ENTER();
        if (sim_activity == seen)
            while (serve())
                continue;
        seen = sim_activity;
    }
    return unused;
}

void sim_progress_start(void) {
    if (sim_peers.serve)
        return;
    sim_peers = (SimPeers){serve, sleep_for_news};

    /* The program's signals are not for this thread, but a kernel's faults are. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGTRAP);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve_while_host_is_away, NULL) != 0)
        sim_fatal("cannot start a thread");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}
