/* Decompresses zstd frames, one after another. This is libzstd's work rather than libarchive's,
 * whose filter refuses the windows of `zstd --long=28` and beyond, which large corpora use. */
#pragma once

#include <zstd.h>

#include "data/corpus/streams/stream.h"

/* Set `packed`, and zero the rest. */
typedef struct {
    Stream *packed;
    ZSTD_DCtx *context;
    bool in_frame;
} Zstd;

Status zstd_pull(void *context, char *data, int64_t room, int64_t *got);
void zstd_close(Zstd *zstd);
