#include "data/corpus/frame_csv.h"

#include <stdlib.h>

#include "base/log.h"
#include "data/corpus/csv/cells.h"
#include "data/corpus/csv/header.h"
#include "data/corpus/json/field_names.h"

typedef struct {
    Feed *feed;
    Header header;
    CellKind *kinds; /* [header.names] */
    Records records;
    RowParser *parser;
    Text row;
} Table;

static Status at_row(const Table *table, Status status) {
    return error_context(status, "%s: row %lld", table->feed->source.name.text,
                         (long long)table->records.row);
}

static Status check_header(const Table *table) {
    const Names *names = &table->header.names;
    const Columns *columns = table->feed->columns;
    Path list = {""};
    for (int i = 0; i < names->count; i++) {
        const char *name = names->items[i], *field = columns_field_of(columns, name);
        bool is_read = table->kinds[i] != CELL_TEXT || name_is_among(field, row_fields) ||
                       name_is_among(field, row_companions);
        for (int j = 0; is_read && j < i; j++)
            if (strcmp(name, names->items[j]) == 0)
                return fail(ERROR_INPUT, "two columns are named \"%s\"", name);
        if (*name && strlen(list.text) < 200)
            list = path_format("%s%s%.60s", list.text, list.text[0] ? ", " : "", name);
    }
    if (table->header.has_content)
        return OK;
    Names named = {0};
    for (int i = 0; i < names->count; i++)
        if (*names->items[i])
            names_add(&named, names->items[i]);
    Path advice = columns_advice(&named, &(Names){0});
    names_free(&named);
    return fail(
        ERROR_INPUT,
        "the first row of a CSV file must name its columns, and there is no \"%s\" among %s. %s",
        columns->content ? columns->content : "text", list.text, advice.text);
}

/* As it is where files were joined. */
static bool repeats_header(const Table *table) {
    const Names *names = &table->header.names;
    if (table->records.count != names->count || names->count == 1)
        return false;
    for (int i = 0; i < names->count; i++) {
        Cell cell = records_cell(&table->records, i);
        int64_t mark = i == 0 && strncmp(cell.text, "\uFEFF", 3) == 0 ? 3 : 0;
        cell = cell_trimmed((Cell){cell.text + mark, cell.bytes - mark});
        if (cell.bytes != (int64_t)strlen(names->items[i]) ||
            strncasecmp(cell.text, names->items[i], (size_t)cell.bytes) != 0)
            return false;
    }
    return true;
}

/* Some programs end each row with a delimiter, or only the header. */
static Status check_width(const Table *table) {
    const Names *names = &table->header.names;
    int64_t cells = table->records.count, columns = names->count;
    while (cells > columns && cell_trimmed(records_cell(&table->records, cells - 1)).bytes == 0)
        cells--;
    while (columns > cells && !*names->items[columns - 1])
        columns--;
    if (cells == columns)
        return OK;
    return fail(ERROR_INPUT, "it has %lld cell%s, and the header %lld%s", (long long)cells,
                cells == 1 ? "" : "s", (long long)columns,
                cells > columns ? "; a cell that holds the delimiter must be in quotes"
                                : "; a cell that holds a line break must be in quotes");
}

static Status write_row(Table *table) {
    const Names *names = &table->header.names;
    Text *row = &table->row;
    TRY(check_width(table));
    row->bytes = 0;
    for (int i = 0; i < names->count && i < table->records.count; i++) {
        const char *name = names->items[i];
        char number[32];
        if (!*name) {
            snprintf(number, sizeof number, "column %d", i + 1);
            name = number;
        }
        text_add(row, i ? "," : "{", 1);
        cell_write_string((Cell){name, (int64_t)strlen(name)}, row);
        text_add(row, ":", 1);
        TRY(error_context(
            cell_write(records_cell(&table->records, i), table->kinds[i], table->parser, row), "%s",
            name));
    }
    text_add(row, "}", 1);
    return OK;
}

static Status take_record(Table *table) {
    const Records *records = &table->records;
    const Source *source = &table->feed->source;
    if (records_count_filled(records) == 0)
        return OK;
    if (records->row < table->header.row) {
        log_warning("%s: row %lld is above the header, and is passed over", source->name.text,
                    (long long)records->row);
        return OK;
    }
    if (records->row == table->header.row)
        return at_row(table, check_header(table));
    if (repeats_header(table))
        return OK;
    for (int64_t i = 0; i < records->count; i++) {
        Cell cell = records_cell(records, i);
        if (source_check_no_nuls(source, cell.text, cell.bytes, records->row) != OK)
            return at_row(table, fail(ERROR_INPUT, "the file " FILLED_WITH_NULS));
    }
    Status status = at_row(table, write_row(table));
    return status == OK ? feed_row(table->feed, table->row.data, table->row.bytes, records->row, 0)
                        : feed_bad_row(table->feed, status);
}

static Status frame_records(Table *table) {
    for (bool found;;) {
        TRY(at_row(table, records_next(&table->records, &found)));
        if (!found)
            return feed_flush(table->feed);
        if (table->header.row == 0 && records_count_filled(&table->records) > 0)
            return at_row(table, fail(ERROR_INPUT,
                                      "a CSV file must begin with a row that names its columns"));
        TRY(take_record(table));
    }
}

Status frame_csv(Stream *stream, bool tabs_first, Feed *feed) {
    Table table = {feed, header_find(stream, feed->columns, tabs_first),
                   .parser = row_parser_create()};
    table.kinds = NEW(CellKind, table.header.names.count);
    for (int i = 0; i < table.header.names.count; i++)
        table.kinds[i] = cell_kind(feed->columns, table.header.names.items[i]);
    feed->source.unit = "row";
    records_open(stream, table.header.dialect, &table.records);
    Status status = frame_records(&table);
    records_close(&table.records);
    row_parser_destroy(table.parser);
    names_free(&table.header.names);
    free(table.kinds);
    free(table.row.data);
    return status;
}

/* Sentences have spaces after their commas, and a line of one word may be a title. */
bool begins_like_csv(Stream *stream, const Columns *columns) {
    Header header = header_find(stream, columns, false);
    bool is_told = columns->content || columns->count > 0;
    bool is_header = header.has_content && header.row == 1 &&
                     (is_told || (header.names.count > 1 && !header.dialect.padded));
    names_free(&header.names);
    return is_header;
}
