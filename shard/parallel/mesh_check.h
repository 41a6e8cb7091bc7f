/* Trials of a connected mesh's collectives. Every rank calls them. */
#pragma once

#include "shard/parallel/mesh.h"

/* Runs each collective of each group on small random inputs whose sums are exact, in every type,
 * and names the one whose result is wrong. It makes each group's first transfers too. */
Status mesh_check(const Mesh *mesh);

/* Times all-gathers of `bytes` a rank, and gives the bytes that a rank receives in a second. */
Status mesh_measure(Collective *group, int64_t bytes, double *bytes_per_second);
