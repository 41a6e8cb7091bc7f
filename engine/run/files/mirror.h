/* What a run keeps in its bucket besides checkpoints, so that a host with an empty disk carries its
 * history on: the lineage, and metrics.jsonl. An object cannot grow, so that file is kept in parts
 * of a fixed size, metrics/part-NNNNNN, and a save sends only the last. It is rank 0's. Nothing
 * here does anything for a run whose checkpoints are on a disk. */
#pragma once

#include "base/file.h"
#include "engine/run/files/folder.h"

#define MIRROR_FOLDER "metrics"

typedef struct {
    const RunFolder *folder; /* NULL where there is no bucket */
    int64_t bytes;           /* of the metrics, in the bucket */
} Mirror;

/* Brings the folder's files up to the bucket's. Metrics that say anything else are set aside. */
Status mirror_open(Mirror *mirror, const RunFolder *folder);
/* Once the launch has its lineage, and has moved the lines that it abandons to the file `aside`. */
Status mirror_begin(Mirror *mirror, const File *metrics, const char *aside);
/* Sends what has been added up to `metrics->bytes`. */
Status mirror_update(Mirror *mirror, const File *metrics);
