/* Collectives over one group of ranks, queued on a device's stream like any other work.
 *
 * A Collective is used on one stream, or on others in turn if events order its calls. Every rank of
 * the group queues the same calls in the same order, and ranks that share several groups interleave
 * their calls alike. Failures stick to the device. Counts are elements per rank, and types are F32,
 * BF16 or F64.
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
    Directory directory; /* valid during create() */
} CollectiveSettings;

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
    /* Sums in place. Every rank gets the same bits. */
    void (*all_reduce)(Collective *collective, DType dtype, int64_t count, void *buffer);
} CollectiveBackend;

struct Collective {
    const CollectiveBackend *backend;
    Device *device;
    Stream stream; /* of the next call */
    int rank, size;
    int64_t bytes_sent; /* by this rank, as a ring would send them */
};

/* Takes the library that suits the device: Gloo for the CPU, NCCL for CUDA. */
Status collective_create(const CollectiveSettings *settings, Collective **collective);
void collective_destroy(Collective *collective);

void collective_all_gather(Collective *collective, DType dtype, int64_t count, const void *part,
                           void *whole);
void collective_reduce_scatter(Collective *collective, DType dtype, int64_t count,
                               const void *whole, void *part);
void collective_all_reduce(Collective *collective, DType dtype, int64_t count, void *buffer);
