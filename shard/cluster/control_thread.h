/* The thread behind a rank's control channel. It moves messages, watches the peers and, on rank 0,
 * settles the verdict.
 *
 * Other threads give it work and read its results through its state, all of which is under `mutex`.
 * Hold that for every function here but start and stop, and wait on `changed` for a letter or the
 * verdict.
 */
#pragma once

#include "kernels/device.h"
#include "shard/cluster/rendezvous.h"
#include "shard/cluster/wire.h"

typedef struct Letter {
    struct Letter *next;
    Header header;
    char *body;
} Letter;

/* A thread that waits for a letter. */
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

typedef struct ControlThread {
    Membership membership;
    double timeout;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t handle;
    int wake; /* an eventfd that ends the thread's poll */
    bool running;
    bool closing;  /* the peers are no longer served */
    bool stopping; /* the thread is to end */

    Peer *peers; /* by rank on rank 0, where entry 0 has no socket; elsewhere just rank 0 */
    int peer_count;
    /* A list for each sender. A pipeline's ballots wait on rank 0 for many micro-batches, and in
     * one list each vote would take a time that grows with the square of the ranks. */
    Letter **letters;
    Wait *waits;
    Activity activity;
    double moved;
    int pipeline_ranks, chunks; /* 0 until they are known */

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
} ControlThread;

/* Takes over the sockets of `contacts`, which are as rendezvous_meet() gives them, even if it
 * fails. */
Status control_thread_start(const Membership *membership, const Contact *contacts, double timeout,
                            ControlThread **started);
/* Ends the thread, closes its sockets and frees it. The verdict, if any, becomes the calling
 * thread's message. */
void control_thread_stop(ControlThread *thread);

/* Delivers a message here or passes it on towards header.to. */
void control_thread_route(ControlThread *thread, Header header, const void *body);
/* The oldest letter that a rank, or ANY_RANK, has sent under `tag`, or NULL. The caller frees it.
 */
Letter *control_thread_take(ControlThread *thread, int from, const char *tag);
/* Drops the letters whose tags begin with `prefix`. */
void control_thread_discard(ControlThread *thread, const char *prefix);
/* Brings a failure of `rank`, with the calling thread's message, to rank 0's attention. `tag` is
 * that of the message which did not come, or empty. */
void control_thread_report(ControlThread *thread, int rank, Status status, const char *tag);
/* Puts the name of a rank, and what it was doing, before the calling thread's message. */
Status control_thread_blame_stalled(const ControlThread *thread, int rank);
/* Makes the calling thread's message the verdict, unless there is one. */
void control_thread_decide(ControlThread *thread, Status status);
/* Records the verdict if this is the rank to do so, sets who logs, and raises it. */
Status control_thread_announce(ControlThread *thread);
