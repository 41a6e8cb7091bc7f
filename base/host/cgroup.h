/* The process's control groups, of v1, v2 or both, and the limits that each sets. */
#pragma once

#include "base/path.h"

/* Adds the folders of its group for `controller` ("memory" or "cpu") and of the groups above, as
 * far as they are visible. Some may not exist, and some may come twice. */
void cgroup_list(const char *controller, Names *folders);

/* These two are false for a group that sets no limit. Cache that the kernel can drop is available,
 * and a part of a core counts as one. */
bool cgroup_read_memory(const char *folder, int64_t *total_bytes, int64_t *available_bytes);
bool cgroup_read_cores(const char *folder, int64_t *total, int64_t *available);

/* From one of the kernel's small files: the number after `label` on the first line that starts with
 * it, or -1 where there is none, as for "max". `next`, if not NULL, gets the number after that. */
int64_t kernel_number(const char *folder, const char *name, const char *label, int64_t *next);
