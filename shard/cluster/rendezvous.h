/* The meeting at start-up: every rank connects to rank 0 and learns its place.
 *
 * Rank 0 listens on MASTER_PORT itself, unless torchrun's agent holds that port; then it takes a
 * free one and gives it out through the agent's store. It stops listening once all have come, and
 * until then it turns away any connection that is not one of its job's ranks. A signal to a rank
 * that has come ends the meeting for all, with ERROR_INTERRUPTED.
 */
#pragma once

#include "shard/cluster/launch.h"
#include "shard/cluster/net.h"

typedef struct {
    int rank, size, local_rank, local_size;
    bool one_host;
    Address address; /* this rank's, as the others reach it */
} Membership;

/* Rank 0 gets a contact for every rank, its own with no socket, and any other rank one for rank 0.
 * The caller frees them. */
Status rendezvous_meet(const Launch *launch, double timeout, Membership *membership,
                       Contact **contacts);
