#include "data/corpus/frame_rows.h"

#include "base/log.h"

enum { END = -1, MAX_LOOK_AHEAD = 1 << 16 };

typedef struct {
    Stream *stream;
    Feed *feed;
    int64_t line;
    int64_t last_line, place; /* of the row before */
} Framer;

static bool is_space(int byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static int peek(Stream *stream, int64_t at) {
    return at < stream->bytes || stream_fill(stream, at + 1) ? (unsigned char)stream->data[at]
                                                             : END;
}

static Status at_line(const Framer *framer, Status status) {
    const Source *source = &framer->feed->source;
    return error_context(status, "%s: %s %lld", source->name.text, source->unit,
                         (long long)framer->line);
}

static Status too_long(const Framer *framer) {
    return at_line(framer,
                   fail(ERROR_INPUT,
                        "the row is longer than the limit of %s; a plain text file has none. If it "
                        "wraps the rows, take them out, as with: jq -c '.data[]'",
                        figure_bytes(MAX_ROW_BYTES).text));
}

/* Gives the byte after it. Files that were joined have byte-order marks between their rows. */
static int skip_space(Framer *framer) {
    for (;;) {
        int byte = peek(framer->stream, 0);
        bool mark = byte == 0xEF && STREAM_STARTS(framer->stream, "\uFEFF");
        if (!mark && !is_space(byte))
            return byte;
        framer->line += byte == '\n';
        stream_take(framer->stream, mark ? 3 : 1);
    }
}

/* Gives a length past the limit as soon as there is one. */
static int64_t line_length(Stream *stream) {
    int64_t seen = 0;
    for (; seen <= MAX_ROW_BYTES && stream_fill(stream, seen + 1); seen = stream->bytes) {
        const char *end = memchr(stream->data + seen, '\n', (size_t)(stream->bytes - seen));
        if (end)
            return end - stream->data;
    }
    return seen;
}

static Status frame_lines(Framer *framer) {
    Stream *stream = framer->stream;
    while (skip_space(framer) != END) {
        int64_t bytes = line_length(stream);
        if (bytes == stream->bytes && stream->ended)
            TRY(at_line(framer, stream_status(stream)));
        if (bytes > MAX_ROW_BYTES)
            TRY(feed_bad_row(framer->feed, too_long(framer)));
        else
            TRY(feed_row(framer->feed, stream->data, bytes, framer->line, 0));
        for (; bytes > 0; bytes = line_length(stream))
            stream_take(stream, bytes);
    }
    return at_line(framer, stream_status(stream));
}

/* For what should not be there, which may be the end. */
static Status unexpected(Framer *framer, int byte, const char *wanted) {
    if (byte == END)
        TRY(at_line(framer, stream_status(framer->stream)));
    return at_line(framer, fail(ERROR_INPUT, "not valid JSON: %s %s",
                                byte == END ? "the file is cut short before" : "expected", wanted));
}

/* No string goes on past its line, so that one stray quote spoils only its own row. */
static Status frame_value(Framer *framer) {
    Stream *stream = framer->stream;
    int64_t bytes = 0, depth = 0, lines = 0;
    for (bool quoted = false, escaped = false, closed = false; !closed; bytes++) {
        int byte = peek(stream, bytes);
        if (byte == END)
            return unexpected(framer, byte, "the end of the row that begins here");
        if (bytes == MAX_ROW_BYTES)
            return too_long(framer);
        if (depth == 0 && !quoted && (byte == ',' || byte == ']' || byte == '}' || byte == '\n'))
            break;
        lines += byte == '\n';
        if (quoted)
            quoted = byte != '\n' && (escaped || byte != '"');
        else if (byte == '"')
            quoted = true;
        else if (byte == '{' || byte == '[')
            depth++;
        else if (byte == '}' || byte == ']')
            closed = --depth == 0;
        escaped = quoted && !escaped && byte == '\\';
    }
    if (bytes == 0)
        return unexpected(framer, 0, "a row");
    framer->place = framer->line == framer->last_line ? framer->place + 1 : 0;
    framer->last_line = framer->line;
    TRY(feed_row(framer->feed, stream->data, bytes, framer->line, framer->place));
    stream_take(stream, bytes);
    framer->line += lines;
    return OK;
}

static Status frame_array(Framer *framer) {
    stream_take(framer->stream, 1);
    for (int byte = skip_space(framer); byte != ']';) {
        TRY(frame_value(framer));
        byte = skip_space(framer);
        if (byte != ',' && byte != ']')
            return unexpected(framer, byte, "',' or ']'");
        if (byte == ',') {
            stream_take(framer->stream, 1);
            skip_space(framer);
        }
    }
    stream_take(framer->stream, 1);
    return OK;
}

static Status frame_values(Framer *framer) {
    for (int byte; (byte = skip_space(framer)) != END;)
        TRY(byte == '[' ? frame_array(framer) : frame_value(framer));
    return at_line(framer, stream_status(framer->stream));
}

/* Looks at the first byte from `*at` that is no space, and moves past it. */
static int next_mark(Stream *stream, int64_t *at) {
    while (*at < MAX_LOOK_AHEAD && is_space(peek(stream, *at)))
        ++*at;
    return peek(stream, (*at)++);
}

static bool is_indented(Stream *stream) {
    int64_t at = 1;
    return next_mark(stream, &at) == '"' && memchr(stream->data, '\n', (size_t)at);
}

/* As an old Mac ends lines. No string has a bare CR, so it can only be between rows. */
static bool is_parted_by_returns(Stream *stream) {
    int64_t bytes = line_length(stream);
    return memmem(stream->data, (size_t)bytes, "}\r{", 3);
}

Status frame_rows(Stream *stream, Feed *feed) {
    Framer framer = {stream, feed, .line = 1};
    int first = skip_space(&framer);
    bool spans_lines =
        first == '[' || (first == '{' && (is_indented(stream) || is_parted_by_returns(stream)));
    TRY(spans_lines ? frame_values(&framer) : frame_lines(&framer));
    return feed_flush(feed);
}

bool begins_like_rows(Stream *stream) {
    int64_t at = 0;
    int byte = next_mark(stream, &at);
    if (byte == '[')
        byte = next_mark(stream, &at);
    return byte == '{' && next_mark(stream, &at) == '"';
}
