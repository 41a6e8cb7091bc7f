/* A text's encoding, told from its first bytes, and its conversion to UTF-8. */
#pragma once

#include <iconv.h>

#include "base/unicode.h"
#include "data/corpus/streams/stream.h"

/* Takes the byte-order mark, if there is one. */
const char *encoding_detect(Stream *stream);

typedef struct {
    Stream *raw;
    iconv_t iconv;
} Converter;

Status converter_open(Stream *raw, const char *encoding, Converter *converter);
/* What is no character becomes the byte 0xFF, which is none in UTF-8 either, so that it is refused
 * where the line is known. */
Status converter_pull(void *context, char *data, int64_t room, int64_t *got);
void converter_close(Converter *converter);
