/* What control.c, the callers' side, shares with control_thread.c. All of it is under `mutex`. */
#pragma once

#include "shard/cluster/control.h"
#include "shard/cluster/wire.h"

enum { MESSAGE_DATA, MESSAGE_HEARTBEAT, MESSAGE_REPORT, MESSAGE_VERDICT, MESSAGE_GOODBYE };

typedef struct Letter {
    struct Letter *next;
    Header header;
    char *body;
} Letter;

/* A thread in control_receive(). */
typedef struct Wait {
    struct Wait *next;
    int from;
    const char *tag;
} Wait;

typedef struct {
    Wire wire;
    HostName host;
    Activity activity;
    double heard; /* when it last sent anything */
    double moved; /* when its activity last changed */
    bool gone;
} Peer;

struct Control {
    Membership membership;
    double timeout;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t thread;
    int wake; /* an eventfd that ends the thread's poll */
    bool running, closing;

    Peer *peers; /* by rank on rank 0, where entry 0 has no socket; elsewhere just rank 0 */
    int peer_count;
    Letter *letters, **last_letter;
    Wait *waits;
    Activity activity;
    double moved;

    Failure suspicion; /* on rank 0: a secondary failure, held back in case its cause turns up */
    double suspicion_time;
    Failure verdict;
    double verdict_time;
    bool rank0_lost, recorded;

    Device *device;
    int64_t device_call; /* that the device was last seen in, since device_call_time */
    double device_call_time;
    void (*record)(void *context, const char *cause);
    void *record_context;
};

void *control_thread_run(void *argument);
void control_wake(const Control *control);

/* Delivers a message here or passes it on towards header.to. */
void control_route(Control *control, Header header, const void *body);
/* Brings a failure of `rank`, with the calling thread's message, to rank 0's attention. `tag` is
 * that of the message which did not come, or empty. */
void control_report(Control *control, int rank, Status status, const char *tag);
/* Makes the calling thread's message the verdict, unless there is one. */
void control_decide(Control *control, Status status);
/* Records the verdict if this is the rank to do so, sets who logs, and raises it. */
Status control_announce(Control *control);
