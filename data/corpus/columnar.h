/* Parquet and Arrow tables. The program tessera-arrow, which lies beside tessera where the build
 * found Apache Arrow, writes their rows as JSON Lines. Being a process of its own, it keeps Arrow's
 * many libraries out of training, and a damaged file cannot crash prepare. */
#pragma once

#include "data/corpus/feed.h"
#include "data/corpus/streams/stream.h"

#define COLUMNAR_PARQUET "parquet"
#define COLUMNAR_ARROW_FILE "arrow-file"
#define COLUMNAR_ARROW_STREAM "arrow-stream"

/* A table is not read from front to back, so one that is no file of its own is held in memory. */
#define MAX_HELD_TABLE_BYTES (4 * GIB)

/* `descriptor` is that of `stream` if it is a whole regular file, or else -1. */
Status columnar_read(const char *format, Stream *stream, int descriptor, Feed *feed);
