#include "shard/cluster/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_int received, interrupts;

static void handle(int number) {
    if (number == SIGINT && ++interrupts > 1)
        _exit(128 + SIGINT);
    received = number;
}

void signals_catch(void) {
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
    /* A closed log or a file size limit must show as a failed write, not end the run. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

int signals_received(void) {
    return received;
}

const char *signals_name(int number) {
    return number == SIGINT ? "SIGINT" : number == SIGUSR1 ? "SIGUSR1" : "SIGTERM";
}
