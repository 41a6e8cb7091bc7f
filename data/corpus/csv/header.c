#include "data/corpus/csv/header.h"

#include <strings.h>

#include "base/numbers.h"
#include "data/corpus/json/field_names.h"

enum { SAMPLE_BYTES = 1 << 16, MAX_TITLE_ROWS = 16, MAX_NAME_BYTES = 256 };

Path header_name(Cell cell, const Columns *columns) {
    cell = cell_trimmed(cell);
    Path name = path_format("%.*s", (int)min64(cell.bytes, MAX_NAME_BYTES), cell.text);
    for (int i = 0; i < columns->count; i++)
        if (strcasecmp(name.text, columns->columns[i]) == 0)
            return path_format("%s", columns->columns[i]);
    const char *const *lists[] = {NAMES(columns->content), row_fields, row_companions,
                                  row_attachments};
    for (int i = 0; i < COUNT_OF(lists); i++)
        for (const char *const *known = lists[i]; *known; known++)
            if (strcasecmp(name.text, *known) == 0)
                return path_format("%s", *known);
    return name;
}

static Header header_of(const Records *records, char delimiter, const Columns *columns) {
    Header header = {{delimiter, records->count > 1}, .row = records->row};
    Names content = {0};
    columns_list_content(columns, &content);
    for (int64_t i = 0; i < records->count; i++) {
        Cell cell = records_cell(records, i);
        Path name = header_name(cell, columns);
        names_add(&header.names, name.text);
        header.dialect.padded &= i == 0 || *cell.text == ' ';
        for (int j = 0; j < content.count; j++)
            header.has_content |= strcmp(name.text, content.items[j]) == 0;
    }
    names_free(&content);
    return header;
}

/* A row that is no wider than one above it is data, whatever words it has. */
static Header try_dialect(const Stream *stream, Dialect dialect, const Columns *columns) {
    Stream sample = {
        .data = stream->data, .bytes = min64(stream->bytes, SAMPLE_BYTES), .ended = true};
    Header best = {.dialect = dialect};
    Records records;
    records_open(&sample, dialect, &records);
    bool found = true;
    for (int64_t widest = 0; !best.has_content && records.row <= MAX_TITLE_ROWS &&
                             records_next(&records, &found) == OK && found;) {
        int64_t filled = records_count_filled(&records);
        if (filled <= widest)
            continue;
        Header header = header_of(&records, dialect.delimiter, columns);
        header.dialect.padded |= dialect.padded;
        bool wins = header.has_content || widest == 0;
        names_free(wins ? &best.names : &header.names);
        best = wins ? header : best;
        widest = filled;
    }
    records_close(&records);
    return best;
}

static bool is_better(const Header *one, const Header *other) {
    if (one->has_content != other->has_content)
        return one->has_content;
    if (one->has_content && one->row != other->row)
        return one->row < other->row;
    return one->names.count > other->names.count;
}

/* The names are read again without their padding, which hides any quotes around them. */
Header header_find(Stream *stream, const Columns *columns, bool tabs_first) {
    stream_fill(stream, SAMPLE_BYTES);
    Header best = {.dialect.delimiter = ','};
    for (const char *delimiter = tabs_first ? "\t,;|" : ",\t;|"; *delimiter; delimiter++) {
        Header header = try_dialect(stream, (Dialect){*delimiter, false}, columns);
        if (header.dialect.padded) {
            names_free(&header.names);
            header = try_dialect(stream, header.dialect, columns);
        }
        bool wins = is_better(&header, &best);
        names_free(wins ? &best.names : &header.names);
        best = wins ? header : best;
    }
    return best;
}
