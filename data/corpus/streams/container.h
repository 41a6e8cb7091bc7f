/* What libarchive opens, as streams: a compressed file, or the members of a tar or zip archive.
 * Nothing is written to disk. */
#pragma once

#include <locale.h>

#include "data/corpus/streams/stream.h"

typedef enum { CONTAINER_COMPRESSED, CONTAINER_TAR, CONTAINER_ZIP } ContainerKind;

typedef struct {
    ContainerKind kind;
    const char *format; /* for messages */
    Stream *packed;
    struct archive *archive;
    locale_t locale;
    int64_t given; /* bytes of `packed` that libarchive has had */
    bool padded;   /* the last of them is 0 */
    bool broken;   /* no member can follow */
} Container;

/* `descriptor` is that of `packed` if it is a whole regular file, or else -1. Close the container
 * even if this fails. */
Status container_open(ContainerKind kind, const char *format, Stream *packed, int descriptor,
                      Container *container);
void container_close(Container *container);

/* Moves to the next regular file, and gives its name; NULL after the last. */
Status container_next(Container *container, const char **name);
/* The bytes of that file. */
Status container_pull(void *context, char *data, int64_t room, int64_t *got);
