/* What this machine offers the process, within the limits of its control groups. */
#pragma once

#include <stdint.h>

/* Under OMP_PROC_BIND or OMP_PLACES, OpenMP binds the first thread to one place before main(), and
 * every thread and rank that it starts would inherit that. This gives it all the places back. */
void host_unbind_first_thread(void);

/* Something that processes share: a machine's memory or cores, or a control group's. Those that
 * share it see the same `id`, whichever container they are in, and no others do. */
typedef struct {
    uint64_t id;
    int64_t total, available; /* bytes or cores */
} HostLimit;

enum { MAX_HOST_LIMITS = 8 };

typedef struct {
    HostLimit items[MAX_HOST_LIMITS];
    int count; /* one at least */
} HostLimits;

HostLimits host_core_limits(void);
HostLimits host_memory_limits(void);
/* The tightest of those, for a process that has them to itself. */
int host_cores(void);
void host_memory(int64_t *total_bytes, int64_t *available_bytes);
/* A size in /proc/self/status, such as "VmSize:". */
int64_t host_process_bytes(const char *label);
/* The process's largest resident size so far. */
int64_t host_peak_bytes(void);

typedef struct {
    char text[64];
} HostName;

HostName host_name(void);
