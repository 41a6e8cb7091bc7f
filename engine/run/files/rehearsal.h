/* A save in small, before step 1, so that a folder that cannot take one is found out at once. */
#pragma once

#include "shard/cluster/control.h"

/* Every rank writes and syncs a file in a folder that rank 0 makes, reads, renames and removes.
 * Nothing is renamed in a bucket. All ranks call it, and fail alike. */
Status rehearse_save(Control *control, const char *checkpoints);
