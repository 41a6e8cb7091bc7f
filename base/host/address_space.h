/* `ulimit -v` and `ulimit -d`. They count memory that is mapped, used or not: a thread's whole
 * stack, and for the first the 64 MiB that malloc sets aside for each thread. */
#pragma once

#include <stdint.h>

/* The tighter of the two. */
typedef struct {
    const char *name; /* "ulimit -v"; NULL where neither is set */
    int64_t bytes;    /* INT64_MAX then */
    int64_t used;
} AddressLimit;

AddressLimit address_space_limit(void);

/* Under a limit, has malloc map little more than it is asked for. Call it before there are threads.
 */
void address_space_economise(void);

/* What a thread maps, and one of OpenMP's. */
int64_t address_space_thread_bytes(void);
int64_t address_space_openmp_thread_bytes(void);
