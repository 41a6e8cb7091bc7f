/* A rank's link to its neighbours in a pipeline: the messages between stages, and their buffers.
 *
 * Hidden states travel in GROUP_FORWARD, on STREAM_FORWARD, and their gradients in GROUP_BACKWARD,
 * on STREAM_BACKWARD. Each direction has a communicator of its own, because with two ranks the next
 * and the one before are the same peer. Compute and transfers take turns in a buffer, ordered by
 * events, so a transfer runs beside the compute that is queued after it.
 */
#pragma once

#include "kernels/arena.h"
#include "shard/parallel/mesh.h"

typedef struct {
    void *data;
    Event *computed, *moved; /* compute, and a transfer, have finished with it */
} MessageBuffer;

/* Without a pipeline it has no buffers and does nothing. */
typedef struct {
    const Mesh *mesh;
    Device *device;
    MessageBuffer *buffers;
    double *token; /* on the device, for stage_link_wait_for_all() */
} StageLink;

typedef struct {
    Group group; /* GROUP_FORWARD or GROUP_BACKWARD */
    bool sending;
    int buffer;
    int64_t bytes;
} Message;

void stage_link_lay_out(StageLink *link, const Mesh *mesh, int buffers, int64_t buffer_bytes,
                        Arena *arena);
void stage_link_free(StageLink *link);

/* Queues a send or a receive, which follows all that was queued for its buffer. */
void stage_link_transfer(const StageLink *link, Message message);
/* Between these two, work on STREAM_COMPUTE reads what was received or writes what is to be sent.
 * The time that it waits for the buffer's last transfer counts as the bubble. */
void *stage_link_open(const StageLink *link, int buffer);
void stage_link_close(const StageLink *link, int buffer);

/* Holds STREAM_COMPUTE until every rank has got here. A rank that has finished its micro-batches
 * would wait for the others in the update anyway; this way that time counts as the bubble. */
void stage_link_wait_for_all(const StageLink *link);
