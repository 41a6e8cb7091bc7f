/* A shard file's footer: a skippable zstd frame that holds the records of the frames before it. */
#pragma once

#include "base/file.h"
#include "checkpoint/sharded/format.h"

Status footer_write(File *file, const FrameRecord *records, int64_t count, ShardSummary *summary);

/* Checks the file's size and the footer against the summary, and that the frames fill the rest of
 * the file. The caller frees the records. */
Status footer_read(const File *file, const ShardSummary *summary, FrameRecord **records);
