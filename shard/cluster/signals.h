/* The requests to stop: SIGTERM, SIGINT, SIGUSR1, SIGHUP unless it is ignored, and an alarm. Each
 * ends in EXIT_INTERRUPTED, by a way that depends on the process's stage. A second SIGINT quits at
 * once. */
#pragma once

#include <signal.h>

#include "base/error.h"

typedef enum {
    STAGE_ALONE,    /* no other rank knows of this one, so it just exits */
    STAGE_STARTING, /* there is nothing to save, so it tells the others and all exit */
    STAGE_TRAINING, /* it is only noted, for the ranks to vote on */
} SignalStage;

/* From here on the stage is STAGE_ALONE. */
void signals_catch(void);
/* Leaves the signals to threads that exist already: neither the caller nor those that it starts
 * later take one. oneDNN's fp32 matmul for AVX2 moves its stack pointer into a buffer on the heap,
 * which a handler's frame would overrun. */
void signals_hand_over(void);
void signals_take_back(void);
void signals_enter(SignalStage stage);
/* Once clock_now() has passed `time`, it is as if a signal had come. A later call moves an alarm
 * that has not yet been noticed. */
void signals_set_alarm(double time);

/* The last such signal, SIGALRM for the alarm, or 0. */
int signals_received(void);
/* ERROR_INTERRUPTED if there has been one, and the stage is STAGE_STARTING. */
Status signals_check_start(void);
const char *signals_name(int number);
/* Adds the four signals, or the three under nohup. */
void signals_add_to(sigset_t *set);
