#include "base/host/host.h"

#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host/cgroup.h"
#include "base/memory.h"
#include "base/random.h"

void host_unbind_first_thread(void) {
    cpu_set_t set;
    if (omp_get_num_places() == 0 || sched_getaffinity(0, sizeof set, &set) != 0)
        return;
    for (int place = 0; place < omp_get_num_places(); place++) {
        int count = omp_get_place_num_procs(place), *cores = NEW(int, count);
        omp_get_place_proc_ids(place, cores);
        for (int i = 0; i < count; i++)
            CPU_SET(cores[i], &set);
        free(cores);
    }
    (void)sched_setaffinity(0, sizeof set, &set);
}

static uint64_t hash_bytes(uint64_t key, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        key = random_bits(key, ((const unsigned char *)data)[i]);
    return key;
}

/* Containers on one machine have different names, and the same boot id. */
static uint64_t machine_id(void) {
    HostName name = {{0}};
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(name.text, sizeof name.text, file))
        name = host_name();
    if (file)
        fclose(file);
    return hash_bytes(0, name.text, sizeof name.text);
}

/* Where there are too many, the loosest gives way. */
static void add_limit(HostLimits *limits, HostLimit limit) {
    HostLimit *loosest = limits->items;
    for (HostLimit *other = limits->items; other < limits->items + limits->count; other++) {
        if (other->id == limit.id)
            return;
        loosest = other->available > loosest->available ? other : loosest;
    }
    if (limits->count < MAX_HOST_LIMITS)
        limits->items[limits->count++] = limit;
    else if (limit.available < loosest->available)
        *loosest = limit;
}

/* The machine's own is the first of `limits`. */
static void add_groups(HostLimits *limits, const char *controller,
                       bool (*read_limit)(const char *, int64_t *, int64_t *)) {
    uint64_t machine = limits->items[0].id;
    Names groups = {0};
    cgroup_list(controller, &groups);
    for (int i = 0; i < groups.count; i++) {
        HostLimit limit;
        struct stat folder;
        if (stat(groups.items[i], &folder) != 0 ||
            !read_limit(groups.items[i], &limit.total, &limit.available))
            continue;
        limit.id = random_key(random_key(machine, folder.st_dev), folder.st_ino);
        add_limit(limits, limit);
    }
    names_free(&groups);
}

HostLimits host_core_limits(void) {
    int64_t online = sysconf(_SC_NPROCESSORS_ONLN);
    HostLimits limits = {{{machine_id(), online, online}}, 1};
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) == 0) {
        int64_t bound = CPU_COUNT(&set);
        add_limit(&limits,
                  (HostLimit){hash_bytes(limits.items[0].id, &set, sizeof set), bound, bound});
    }
    add_groups(&limits, "cpu", cgroup_read_cores);
    return limits;
}

HostLimits host_memory_limits(void) {
    int64_t installed = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t available = kernel_number("/proc", "meminfo", "MemAvailable:", NULL) * KIB;
    HostLimits limits = {{{machine_id(), installed, available > 0 ? available : installed}}, 1};
    add_groups(&limits, "memory", cgroup_read_memory);
    return limits;
}

static HostLimit tightest(HostLimits limits) {
    HostLimit least = limits.items[0];
    for (int i = 1; i < limits.count; i++) {
        least.total = min64(least.total, limits.items[i].total);
        least.available = min64(least.available, limits.items[i].available);
    }
    return least;
}

int host_cores(void) {
    return (int)max64(1, tightest(host_core_limits()).total);
}

void host_memory(int64_t *total_bytes, int64_t *available_bytes) {
    HostLimit least = tightest(host_memory_limits());
    *total_bytes = least.total;
    *available_bytes = least.available;
}

int64_t host_process_bytes(const char *label) {
    return max64(0, kernel_number("/proc/self", "status", label, NULL)) * KIB;
}

int64_t host_peak_bytes(void) {
    return host_process_bytes("VmHWM:");
}

HostName host_name(void) {
    HostName name = {{0}};
    gethostname(name.text, sizeof name.text - 1);
    return name;
}
