#include "data/corpus/csv/records.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "data/corpus/batches/batch.h"

enum {
    STRICT = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL,
    BLOCK_BYTES = 1 << 16,
    MAX_CELLS = 1 << 16
};

static int is_nothing(unsigned char byte) {
    (void)byte;
    return false;
}

static int is_blank(unsigned char byte) {
    return byte == ' ';
}

void records_open(Stream *stream, Dialect dialect, Records *records) {
    *records = (Records){.stream = stream};
    csv_init(&records->parser, STRICT);
    csv_set_delim(&records->parser, (unsigned char)dialect.delimiter);
    csv_set_space_func(&records->parser, dialect.padded ? is_blank : is_nothing);
    csv_set_blk_size(&records->parser, BLOCK_BYTES);
}

void records_close(Records *records) {
    csv_free(&records->parser);
    free(records->text.data);
    free(records->ends);
}

static void take_cell(void *data, size_t bytes, void *context) {
    Records *records = context;
    const char *at = bytes ? data : "", *end = at + bytes;
    for (const char *found; (found = memchr(at, '\r', (size_t)(end - at))); at = found + 1) {
        text_add(&records->text, at, found - at);
        text_add(&records->text, "\n", found + 1 == end || found[1] != '\n');
    }
    text_add(&records->text, at, end - at);
    text_add(&records->text, "", 1);
    if (records->count == records->capacity) {
        records->capacity = 2 * records->capacity + 16;
        records->ends = memory_resize(records->ends, records->capacity, sizeof *records->ends);
    }
    records->ends[records->count++] = records->text.bytes;
}

static void end_record(int terminator, void *context) {
    Records *records = context;
    records->complete = !(terminator == '\n' && records->after_return && records->count == 0);
    records->after_return = terminator == '\r';
}

/* A quote within a cell that does not begin with one is a character, as it is to a spreadsheet. */
static Status parse(Records *records, int64_t bytes) {
    struct csv_parser *parser = &records->parser;
    Stream *stream = records->stream;
    int64_t done =
        (int64_t)csv_parse(parser, stream->data, (size_t)bytes, take_cell, end_record, records);
    stream_take(stream, done);
    if (done == bytes)
        return OK;
    if (csv_error(parser) != CSV_EPARSE)
        memory_exhausted();
    if (parser->quoted)
        return fail(ERROR_INPUT, "a cell in quotes goes on after its closing quote, or was never "
                                 "closed; a quote within such a cell must be doubled");
    csv_set_opts(parser, CSV_REPALL_NL);
    stream_take(stream, (int64_t)csv_parse(parser, stream->data, 1, NULL, NULL, NULL));
    csv_set_opts(parser, STRICT);
    return OK;
}

/* Up to and with the next line end, so that one call ends at most one record. */
static int64_t next_piece(const Stream *stream) {
    int64_t bytes = min64(stream->bytes, BLOCK_BYTES);
    for (int64_t at = 0; at < bytes; at++)
        if (stream->data[at] == '\n' || stream->data[at] == '\r')
            return at + 1;
    return bytes;
}

Status records_next(Records *records, bool *found) {
    records->row++;
    records->count = records->text.bytes = 0;
    *found = records->complete = false;
    while (!records->complete && stream_fill(records->stream, 1)) {
        TRY(parse(records, next_piece(records->stream)));
        if (records->count > MAX_CELLS)
            return fail(ERROR_INPUT, "the row has more than the limit of %d cells", MAX_CELLS);
        if (records->text.bytes + (int64_t)records->parser.entry_pos > MAX_ROW_BYTES)
            return fail(ERROR_INPUT,
                        "the row is longer than the limit of %s; is a quote not closed?",
                        figure_bytes(MAX_ROW_BYTES).text);
    }
    if (!records->complete) {
        TRY(stream_status(records->stream));
        if (csv_fini(&records->parser, take_cell, end_record, records) != 0)
            return fail(ERROR_INPUT, "the file ends within a cell whose quote is not closed");
    }
    *found = records->complete;
    return OK;
}

Cell records_cell(const Records *records, int64_t index) {
    int64_t start = index > 0 ? records->ends[index - 1] : 0;
    return (Cell){records->text.data + start, records->ends[index] - start - 1};
}

int64_t records_count_filled(const Records *records) {
    int64_t filled = 0;
    for (int64_t i = 0; i < records->count; i++)
        filled += cell_trimmed(records_cell(records, i)).bytes > 0;
    return filled;
}

static bool is_space(char byte) {
    return byte == ' ' || byte == '\t' || byte == '\n';
}

Cell cell_trimmed(Cell cell) {
    while (cell.bytes > 0 && is_space(*cell.text))
        cell.text++, cell.bytes--;
    while (cell.bytes > 0 && is_space(cell.text[cell.bytes - 1]))
        cell.bytes--;
    return cell;
}
