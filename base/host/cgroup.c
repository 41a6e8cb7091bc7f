#include "base/host/cgroup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

#define USUAL_MOUNT "/sys/fs/cgroup"
/* v1 has no word for it, and shows a number near 2^63. */
#define UNLIMITED (INT64_MAX / 2)

int64_t kernel_number(const char *folder, const char *name, const char *label, int64_t *next) {
    FILE *file = fopen(path_join(folder, name).text, "re");
    if (!file)
        return -1;
    int64_t value = -1;
    char line[256];
    while (fgets(line, sizeof line, file))
        if (strncmp(line, label, strlen(label)) == 0) {
            char *start = line + strlen(label), *end;
            value = strtoll(start, &end, 10);
            value = end == start ? -1 : value;
            if (next)
                *next = strtoll(end, NULL, 10);
            break;
        }
    fclose(file);
    return value;
}

static bool lists(const char *commas, const char *word) {
    return strstr(path_format(",%s,", commas).text, path_format(",%s,", word).text);
}

/* mountinfo writes a space as \040. */
static char *unescape(char *text) {
    char *to = text;
    for (const char *from = text; *from; to++) {
        bool is_octal = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(is_octal ? (from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7) : *from);
        from += is_octal ? 4 : 1;
    }
    *to = '\0';
    return text;
}

/* `point` shows the hierarchy from `root` down. Inside a cgroup namespace, a root that starts with
 * "/.." lies above the namespace, by a way that cannot be seen; a group that does lies outside. */
static void add_visible(const char *group, const char *root, const char *point, Names *folders) {
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    bool is_below = strncmp(group, root, length) == 0 && strchr("/", group[length]);
    if (is_below && strstr(group + length, "/../"))
        return;
    Path below = path_format("%s", is_below ? group + length : "");
    for (char *slash; (slash = strrchr(below.text, '/')); *slash = '\0')
        if (slash[1])
            names_add(folders, path_format("%s%s", point, below.text).text);
    if (is_below || path_has_suffix(root, "/.."))
        names_add(folders, point);
}

/* A line is "ID PARENT DEVICE ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS". `controller` is NULL
 * for v2. */
static void add_mounted(const char *group, const char *controller, Names *folders) {
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts)
        return;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, mounts) > 0;) {
        char root[PATH_MAX], point[PATH_MAX], type[16], options[512];
        const char *rest = strstr(line, " - ");
        if (rest && sscanf(line, "%*s %*s %*s %4095s %4095s", root, point) == 2 &&
            sscanf(rest, " - %15s %*s %511s", type, options) == 2 &&
            strcmp(type, controller ? "cgroup" : "cgroup2") == 0 &&
            (!controller || lists(options, controller)))
            add_visible(group, unescape(root), unescape(point), folders);
    }
    free(line);
    fclose(mounts);
}

/* A line is "ID:CONTROLLERS:GROUP", with no controllers for v2. The usual places count too, since a
 * sandbox may show the files there on a file system of another type. */
void cgroup_list(const char *controller, Names *folders) {
    names_add(folders, USUAL_MOUNT);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return;
    for (char line[2 * PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !lists(controllers, controller)))
            continue;
        group[strcspn(group, "\n")] = '\0';
        add_mounted(group, *controllers ? controller : NULL, folders);
        add_visible(group, "/",
                    *controllers ? path_join(USUAL_MOUNT, controller).text : USUAL_MOUNT, folders);
    }
    fclose(groups);
}

static int64_t statistic(const char *folder, const char *label) {
    return max64(0, kernel_number(folder, "memory.stat", label, NULL));
}

static int64_t read_limit(const char *folder, const char *name, const char *label) {
    int64_t limit = kernel_number(folder, name, label, NULL);
    return limit > 0 ? limit : UNLIMITED;
}

/* Beyond memory.high a process is not killed, but throttled almost to a halt. v1's hierarchical
 * limit takes in the groups above, visible or not. */
bool cgroup_read_memory(const char *folder, int64_t *total_bytes, int64_t *available_bytes) {
    int64_t limit =
        min64(read_limit(folder, "memory.max", ""), read_limit(folder, "memory.high", ""));
    limit = min64(limit, read_limit(folder, "memory.limit_in_bytes", ""));
    limit = min64(limit, read_limit(folder, "memory.stat", "hierarchical_memory_limit "));

    int64_t used_v2 = kernel_number(folder, "memory.current", "", NULL) -
                      statistic(folder, "active_file ") - statistic(folder, "inactive_file ") -
                      statistic(folder, "slab_reclaimable ");
    int64_t used_v1 = kernel_number(folder, "memory.usage_in_bytes", "", NULL) -
                      statistic(folder, "total_active_file ") -
                      statistic(folder, "total_inactive_file ");
    int64_t anonymous = max64(statistic(folder, "anon "), statistic(folder, "total_rss "));
    *total_bytes = limit;
    *available_bytes = max64(0, limit - max64(anonymous, max64(used_v1, used_v2)));
    return limit < UNLIMITED;
}

bool cgroup_read_cores(const char *folder, int64_t *total, int64_t *available) {
    int64_t period = 0, quota = kernel_number(folder, "cpu.max", "", &period);
    if (quota <= 0) {
        quota = kernel_number(folder, "cpu.cfs_quota_us", "", NULL);
        period = kernel_number(folder, "cpu.cfs_period_us", "", NULL);
    }
    if (quota <= 0 || period <= 0)
        return false;
    *total = *available = (quota - 1) / period + 1;
    return true;
}
