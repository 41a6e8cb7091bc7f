#include "data/corpus/streams/encoding.h"

#include "base/numbers.h"

enum { SAMPLE_BYTES = 1024, MIN_SAMPLE_UNITS = 8, MAX_CHARACTER_BYTES = 4 };

/* Without a mark, UTF-16 in a Latin script would pass for UTF-8 with a NUL in every other byte.
 * ICU's detector will not do: it judges by the first 15 characters, so a title in another script
 * misleads it. */
static const char *unmarked_encoding(const Stream *stream) {
    int64_t units = min64(stream->bytes, SAMPLE_BYTES) / 2, zeros[2] = {0};
    for (int64_t i = 0; i < 2 * units; i++)
        zeros[i % 2] += stream->data[i] == '\0';
    for (int side = 0; side < 2 && units >= MIN_SAMPLE_UNITS; side++)
        if (zeros[side] > units / 2 && zeros[!side] <= units / 16)
            return side ? "UTF-16LE" : "UTF-16BE";
    return UTF8;
}

const char *encoding_detect(Stream *stream) {
    stream_fill(stream, SAMPLE_BYTES);
    ByteOrderMark mark = unicode_byte_order_mark(stream->data, stream->bytes);
    stream_take(stream, mark.bytes);
    return mark.bytes ? mark.encoding : unmarked_encoding(stream);
}

Status converter_open(Stream *raw, const char *encoding, Converter *converter) {
    *converter = (Converter){raw, iconv_open(UTF8, encoding)};
    if ((intptr_t)converter->iconv == -1)
        return fail_errno(ERROR_SYSTEM, "cannot convert from %s", encoding);
    return OK;
}

Status converter_pull(void *context, char *data, int64_t room, int64_t *got) {
    Converter *converter = context;
    Stream *raw = converter->raw;
    if (!stream_fill(raw, MAX_CHARACTER_BYTES) && (raw->bytes == 0 || stream_status(raw) != OK))
        return stream_status(raw);
    char *in = raw->data, *out = data;
    size_t left = (size_t)raw->bytes, free_bytes = (size_t)room;
    iconv(converter->iconv, &in, &left, &out, &free_bytes);
    stream_take(raw, in - raw->data);
    if (out == data) {
        *out++ = '\xFF';
        stream_take(raw, min64(raw->bytes, 2));
    }
    *got = out - data;
    return OK;
}

void converter_close(Converter *converter) {
    iconv_close(converter->iconv);
}
