#include "data/corpus/frame_text.h"

#include "base/unicode.h"

/* Neither inside a character nor between CR and LF. */
static int64_t piece_end(const char *data) {
    int64_t end = BATCH_BYTES;
    while (end > BATCH_BYTES - 3 && utf8_continues(data[end]))
        end--;
    return end - (data[end] == '\n' && data[end - 1] == '\r');
}

static void add_without_returns(Text *text, const char *at, const char *end) {
    for (const char *found; (found = memchr(at, '\r', (size_t)(end - at))); at = found + 1)
        text_add(text, at, found - at + (found + 1 == end || found[1] != '\n'));
    text_add(text, at, end - at);
}

static int64_t keep_lead(const Text *text, char lead[PIECE_LEAD_BYTES]) {
    int64_t start = text->bytes - min64(text->bytes, PIECE_LEAD_BYTES);
    while (start < text->bytes && utf8_continues(text->data[start]))
        start++;
    memcpy(lead, text->data + start, (size_t)(text->bytes - start));
    return text->bytes - start;
}

Status frame_text(Stream *stream, Feed *feed) {
    char lead[PIECE_LEAD_BYTES];
    int64_t lead_bytes = 0, line = 1;
    for (bool first = true;; first = false) {
        bool last = !stream_fill(stream, BATCH_BYTES + 1);
        int64_t bytes = last ? stream->bytes : piece_end(stream->data);
        int64_t lines = count_lines(stream->data, bytes);
        if (last)
            TRY(error_context(stream_status(stream), "%s: line %lld", feed->source.name.text,
                              (long long)(line + lines)));
        if (bytes == 0)
            return OK;
        if (!feed->selection->reading.legacy)
            TRY(source_check_no_nuls(&feed->source, stream->data, bytes, line));
        Batch *batch = feed_begin_piece(feed);
        batch->first = first;
        batch->last = last;
        batch->lead = lead_bytes;
        batch->line = line;
        text_add(&batch->text, lead, lead_bytes);
        add_without_returns(&batch->text, stream->data, stream->data + bytes);
        lead_bytes = keep_lead(&batch->text, lead);
        line += lines;
        stream_take(stream, bytes);
        TRY(feed_end_piece(feed));
    }
}
