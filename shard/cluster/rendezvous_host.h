/* Rank 0's side of the meeting. It never blocks on one connection. */
#pragma once

#include "shard/cluster/launch.h"
#include "shard/cluster/rendezvous_protocol.h"

/* Fills `contacts`, one for each rank, and `welcome` with what rank 0 would have sent itself. The
 * caller closes the sockets, also after a failure. */
Status rendezvous_host(const Launch *launch, double timeout, Contact *contacts, Welcome *welcome);
