#include "shard/cluster/signals.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"

#define BEFORE_TRAINING " before training began; the same command carries on"

static const struct {
    int number;
    const char *name;
} stop_signals[] = {
    {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGUSR1, "SIGUSR1"}, {SIGHUP, "SIGHUP"}};

static atomic_int received, interrupts, current_stage;
static _Atomic double alarm_time = INFINITY;

const char *signals_name(int number) {
    for (int i = 0; i < COUNT_OF(stop_signals); i++)
        if (stop_signals[i].number == number)
            return stop_signals[i].name;
    return "Slurm's time limit";
}

/* Without stdio, which a handler may not call. */
static void say_interrupted(int number) {
    char line[128];
    char *end = stpcpy(stpcpy(line, "interrupted by "), signals_name(number));
    end = stpcpy(end, BEFORE_TRAINING "\n");
    (void)!write(STDERR_FILENO, line, (size_t)(end - line));
}

static void handle(int number) {
    if (current_stage == STAGE_ALONE) {
        say_interrupted(number);
        _exit(EXIT_INTERRUPTED);
    }
    if (number == SIGINT && ++interrupts > 1)
        _exit(128 + SIGINT);
    received = number;
}

void signals_add_to(sigset_t *set) {
    for (int i = 0; i < COUNT_OF(stop_signals); i++)
        sigaddset(set, stop_signals[i].number);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
        sigdelset(set, SIGHUP);
}

void signals_catch(void) {
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    signals_add_to(&action.sa_mask);
    /* A closed log or a file size limit must show as a failed write, not end the run. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    for (int i = 0; i < COUNT_OF(stop_signals); i++)
        if (sigismember(&action.sa_mask, stop_signals[i].number))
            sigaction(stop_signals[i].number, &action, NULL);
}

static void change_mask(int how) {
    sigset_t set;
    sigemptyset(&set);
    signals_add_to(&set);
    pthread_sigmask(how, &set, NULL);
}

void signals_hand_over(void) {
    change_mask(SIG_BLOCK);
}

void signals_take_back(void) {
    change_mask(SIG_UNBLOCK);
}

void signals_enter(SignalStage stage) {
    current_stage = stage;
}

void signals_set_alarm(double time) {
    alarm_time = time;
}

int signals_received(void) {
    if (clock_now() > alarm_time)
        atomic_compare_exchange_strong(&received, &(int){0}, SIGALRM);
    return received;
}

Status signals_check_start(void) {
    /* In this order, so that a signal of the next stage is never taken for one of this. */
    int number = signals_received();
    if (!number || current_stage != STAGE_STARTING)
        return OK;
    return fail(ERROR_INTERRUPTED, "interrupted by %s" BEFORE_TRAINING, signals_name(number));
}
