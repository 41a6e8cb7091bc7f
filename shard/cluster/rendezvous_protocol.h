/* The two messages of the meeting, and the store's keys.
 *
 * The store's keys outlive a restart, and nothing in the environment names an attempt alike on all
 * nodes. So a rank sets HELLO_KEY to a fresh random number, and rank 0 answers under that number
 * with "token port address": an answer can only come from a rank 0 that is alive now.
 *
 * A rank that gets a signal between its Hello and its Welcome reports it as it would on the control
 * channel, since rank 0 may have gone on to that by the time the report arrives.
 */
#pragma once

#include "shard/cluster/launch.h"
#include "shard/cluster/net.h"

#define HELLO_KEY "tessera/hello/%d"
#define REPLY_KEY "tessera/reply/%.16s"
#define GREETING "tessera " TESSERA_VERSION

/* A rank that waits says for whom, after this long and then at each period. */
enum { NOTICE_SECONDS = 5, NOTICE_PERIOD_SECONDS = 60 };

typedef struct {
    char greeting[32];
    uint64_t token;
    int32_t rank, size;
    HostName host;
    JobMark mark;
} Hello;

typedef struct {
    char greeting[32];
    int32_t status; /* not OK with a `problem` */
    int32_t local_rank, local_size, one_host;
    Address address;
    HostName host; /* rank 0's */
    char problem[512];
} Welcome;
