/* The two messages of the meeting, and the store's keys.
 *
 * The store's keys outlive a restart, and nothing in the environment names an attempt alike on all
 * nodes. So a rank sets HELLO_KEY to a fresh random number, and rank 0 answers under that number
 * with "token port address": an answer can only come from a rank 0 that is alive now.
 */
#pragma once

#include "shard/cluster/net.h"

#define HELLO_KEY "tessera/hello/%d"
#define REPLY_KEY "tessera/reply/%.16s"
#define GREETING "tessera " TESSERA_VERSION

typedef struct {
    char greeting[32];
    uint64_t token;
    int32_t rank, size;
    HostName host;
} Hello;

typedef struct {
    char greeting[32];
    int32_t status; /* not OK with a `problem` */
    int32_t local_rank, local_size, one_host;
    Address address;
    HostName host; /* rank 0's */
    char problem[512];
} Welcome;
