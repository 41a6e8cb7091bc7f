/* A rank's part of the memory or the cores that it shares with other ranks of its job. */
#pragma once

#include "base/host/host.h"
#include "shard/cluster/control.h"

/* Divides what is available of each of `limits` evenly among the ranks that are under it, and gives
 * this rank's smallest part. Every rank calls it. */
Status host_share(Control *control, HostLimits limits, int64_t *share);
