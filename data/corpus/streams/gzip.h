/* Inflates gzip members, one after another. This is zlib's work rather than libarchive's, whose
 * filter checks no CRC and so would pass damaged text on as good. */
#pragma once

#include <zlib.h>

#include "data/corpus/streams/stream.h"

/* Set `packed`, and zero the rest. */
typedef struct {
    Stream *packed;
    z_stream zlib;
    bool begun, in_member;
} Gzip;

Status gzip_pull(void *context, char *data, int64_t room, int64_t *got);
void gzip_close(Gzip *gzip);
