#include "base/host/address_space.h"

#include <ctype.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/host/host.h"
#include "base/numbers.h"

/* A guard, and the thread's own variables. */
#define BESIDE_STACK_BYTES (128 * KIB)

AddressLimit address_space_limit(void) {
    static const struct {
        int resource;
        const char *name, *label;
    } kinds[] = {{RLIMIT_AS, "ulimit -v", "VmSize:"}, {RLIMIT_DATA, "ulimit -d", "VmData:"}};
    AddressLimit tightest = {.bytes = INT64_MAX};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        struct rlimit set;
        if (getrlimit(kinds[i].resource, &set) != 0 || set.rlim_cur >= INT64_MAX)
            continue;
        AddressLimit limit = {kinds[i].name, (int64_t)set.rlim_cur,
                              host_process_bytes(kinds[i].label)};
        if (limit.bytes - limit.used < tightest.bytes - tightest.used)
            tightest = limit;
    }
    return tightest;
}

/* Large blocks are mapped one by one, so that freeing them gives the space back. */
void address_space_economise(void) {
    if (!address_space_limit().name)
        return;
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, (int)MIB);
    mallopt(M_TRIM_THRESHOLD, (int)(2 * MIB));
}

int64_t address_space_thread_bytes(void) {
    pthread_attr_t attributes;
    size_t bytes = 0;
    pthread_attr_init(&attributes);
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return (int64_t)bytes + BESIDE_STACK_BYTES;
}

/* OpenMP has no call that tells. Its variable is a number of KiB, unless B, K, M or G follows. */
int64_t address_space_openmp_thread_bytes(void) {
    static const char units[] = "BKMG";
    const char *text = getenv("OMP_STACKSIZE") ? getenv("OMP_STACKSIZE") : getenv("GOMP_STACKSIZE");
    char *end = NULL;
    int64_t size = text ? min64(strtoll(text, &end, 10), INT32_MAX) : 0;
    if (size <= 0)
        return address_space_thread_bytes();
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    return min64(size << (unit ? 10 * (unit - units) : 10), 1024 * GIB) + BESIDE_STACK_BYTES;
}
