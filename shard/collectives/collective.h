/* Collectives over one group of ranks, queued on a device's stream like any other work.
 *
 * A Collective is used on one stream, or on others in turn if events order its calls. Every rank of
 * the group queues the same calls in the same order, and ranks that share several groups interleave
 * their calls alike. Failures stick to the device. Counts are elements per rank, and types are F32,
 * BF16 or F64.
 *
 * Transfers are the exception: only their two ranks take part, and they move bytes of any type.
 * Those two still keep one order among their transfers, their collectives and their other groups.
 */
#pragma once

#include "kernels/device.h"

/* How a group's ranks find each other. publish() sends a value to every other member; lookup()
 * waits, with a deadline, for the value that one of them published, and the caller frees it. */
typedef struct {
    void *context;
    Status (*publish)(void *context, const char *key, const void *value, int64_t bytes);
    Status (*lookup)(void *context, const char *key, void **value, int64_t *bytes);
} Directory;

typedef struct {
    Device *device;
    Stream stream;
    int rank, size;      /* within the group; size is at least 2 */
    const char *address; /* this host's numeric address as the other ranks reach it */
    bool one_host;       /* the whole job is on this host, so listen on loopback only */
    int near;            /* as Collective has it; 0 stands for `size` */
    int channels; /* the most multiprocessors that a call may take on a GPU; 0 for no limit */
    Directory directory; /* valid during create() */
} CollectiveSettings;

/* A send to another rank of the group, or a receive from one. Between two ranks, the nth send meets
 * the nth receive, which must have the same size. One of no bytes is left out, on both sides. */
typedef struct {
    int peer;
    bool sending;
    void *data; /* on the device */
    int64_t bytes;
} Transfer;

static inline Transfer transfer_send(int peer, const void *data, int64_t bytes) {
    Transfer transfer = {peer, true, (void *)data, bytes};
    return transfer;
}

static inline Transfer transfer_receive(int peer, void *data, int64_t bytes) {
    Transfer transfer = {peer, false, data, bytes};
    return transfer;
}

typedef enum { REDUCE_SUM, REDUCE_MAX } Reduction;

typedef struct Collective Collective;

typedef struct {
    /* create() allocates a struct that starts with a zeroed Collective. destroy() frees it: if the
     * device has failed it aborts whatever is in flight, and otherwise all work is done. */
    Status (*create)(const CollectiveSettings *settings, Collective **collective);
    void (*destroy)(Collective *collective);

    /* `whole` is [size, count] and `part` is [count]; `part` may be this rank's row of `whole`. */
    void (*all_gather)(Collective *collective, DType dtype, int64_t count, const void *part,
                       void *whole);
    void (*reduce_scatter)(Collective *collective, DType dtype, int64_t count, const void *whole,
                           void *part);
    /* In place. Every rank gets the same bits. */
    void (*all_reduce)(Collective *collective, Reduction reduction, DType dtype, int64_t count,
                       void *buffer);
    /* As collective_transfer(). */
    void (*transfer)(Collective *collective, const Transfer *transfers, int count);

    /* As collective_register() and collective_unregister(); NULL where there is nothing to gain. */
    Status (*add_buffer)(Collective *collective, void *buffer, int64_t bytes);
    void (*drop_buffers)(Collective *collective);
} CollectiveBackend;

struct Collective {
    const CollectiveBackend *backend;
    Device *device;
    Stream stream; /* of the next call */
    int rank, size;
    int near;             /* each run of this many ranks shares a host; it divides `size` */
    int64_t bytes_sent;   /* by this rank, as a ring would send them */
    Transfer *all_to_all; /* [2 · size], from the first all-to-all on */
};

/* Takes the library that suits the device: Gloo for the CPU, NCCL for CUDA. */
Status collective_create(const CollectiveSettings *settings, Collective **collective);
void collective_destroy(Collective *collective);

/* Lets the library work in a whole buffer from allocate_shared(), without copies of its own, until
 * the Collective is destroyed. In any one call, every rank's buffers must be registered or none's,
 * and a collective's whole buffer must lie at the same offset in them. A failure does not stick. */
Status collective_register(Collective *collective, void *buffer, int64_t bytes);
/* Takes back all registrations, once queued work is done. A failure sticks. */
void collective_unregister(Collective *collective);

void collective_all_gather(Collective *collective, DType dtype, int64_t count, const void *part,
                           void *whole);
void collective_reduce_scatter(Collective *collective, DType dtype, int64_t count,
                               const void *whole, void *part);
void collective_all_reduce(Collective *collective, DType dtype, int64_t count, void *buffer);
/* As that sum, but it gives the largest. No value is NaN. */
void collective_all_max(Collective *collective, int64_t count, float *buffer);

/* Queues sends and receives as one piece of work, in which none waits for another, except that
 * those with the same peer and direction go in order. The list is read during the call. What is
 * received may not overlap any other buffer of the list.
 *
 * A send holds up its stream until the peer has reached the receive, so two ranks that each send
 * and then receive deadlock unless one of them puts both in one call. The peers need not divide
 * their transfers into calls alike. NCCL connects each peer and direction at its first transfer:
 * that call also holds up the host until the peer has made its own, and takes GPU memory for
 * buffers. */
void collective_transfer(Collective *collective, const Transfer *transfers, int count);

/* `sent` and `received` are disjoint, and each is a run of rows for every rank, this one included,
 * in rank order and with no gaps. Run r of `sent` goes to rank r, and run r of `received` comes
 * from it. The runs' lengths, [size] each, are on the host and are read during the call; NULL
 * stands for one row each. Two ranks agree on what passes between them, which may be nothing. It is
 * made of transfers, so it is no barrier. */
void collective_all_to_all(Collective *collective, int64_t row_bytes, const void *sent,
                           const int64_t *sent_rows, void *received, const int64_t *received_rows);
