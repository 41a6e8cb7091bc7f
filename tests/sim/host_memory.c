/* A plan allows each rank some of the host's memory for NVIDIA's libraries, which the simulator
 * never loads. So its host has that much more, and eight ranks run on a small machine. */
#include "base/host/host.h"
#include "base/numbers.h"

#define LIBRARIES_OF_EIGHT_RANKS (24 * GIB)

HostLimits __real_host_memory_limits(void);

HostLimits __wrap_host_memory_limits(void) {
    HostLimits limits = __real_host_memory_limits();
    for (int i = 0; i < limits.count; i++) {
        limits.items[i].total += LIBRARIES_OF_EIGHT_RANKS;
        limits.items[i].available += LIBRARIES_OF_EIGHT_RANKS;
    }
    return limits;
}
