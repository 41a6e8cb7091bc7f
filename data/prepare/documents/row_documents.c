#include "data/prepare/documents/row_documents.h"

#include "data/corpus/json/row_wrapper.h"
#include "data/prepare/documents/row_fields.h"
#include "data/prepare/documents/row_shapes.h"

static void add_fault(RowReader *reader, Status status) {
    row_reader_end_document(reader)->fault =
        fault_of(status, reader->fatal || status != ERROR_INPUT);
}

static Status at_line(const RowReader *reader, Status status) {
    const Source *source = &reader->batch->source;
    if (reader->row->place > 0)
        status = error_context(status, "row %lld", (long long)reader->row->place + 1);
    return error_context(status, "%s: %s %lld", source->name.text, source->unit,
                         (long long)reader->row->line);
}

/* Leaves the batch as it was if it fails. */
static Status read_row(RowReader *reader, const Value *row, const char *field) {
    Batch *batch = reader->batch;
    int64_t ids = batch->ids.count, documents = batch->document_count;
    reader->unwanted = reader->fatal = reader->paired = false;
    reader->used_count = 0;
    reader->omissions = 0;
    Status status = row_shapes_read(reader, row, field);
    if (status == OK)
        status = row_fields_apply(reader, row);
    if (status != OK || reader->unwanted) {
        batch->ids.count = ids;
        batch->mask.bytes = min64(batch->mask.bytes, ids);
        batch->document_count = documents;
    }
    TRY(status);
    row_fields_note_unused(reader, row);
    row_reader_end_document(reader);
    return OK;
}

typedef struct {
    RowReader *reader;
    Wrapped wrapped;
    long long place;
} Unwrapping;

static Status read_wrapped_row(void *context, const Value *row) {
    Unwrapping *unwrapping = context;
    RowReader *reader = unwrapping->reader;
    Status status = error_context(read_row(reader, row, unwrapping->wrapped.field), "%.40s[%lld]",
                                  unwrapping->wrapped.list, unwrapping->place++);
    if (status != OK)
        add_fault(reader, at_line(reader, status));
    return OK;
}

static Status read_entry(RowReader *reader) {
    Value row;
    Wrapped wrapped = {0};
    bool legacy = reader->settings->legacy;
    reader->fatal = false;
    TRY(row_syntax_parse(reader->parser, reader->batch, reader->row, !legacy, &reader->repairs,
                         &row));
    if (!legacy)
        TRY(at_line(reader, row_wrapper_find(&row, reader->settings->columns, &wrapped)));
    if (!wrapped.list)
        return at_line(reader, read_row(reader, &row, reader->settings->columns->content));
    reader->used_count = 0;
    Value list = row_use(reader, &row, wrapped.list), system;
    TRY(at_line(reader, row_system_prompt(reader, &row, &system)));
    if (system.kind)
        return at_line(
            reader,
            fail(ERROR_INPUT,
                 "a system prompt beside the list of rows is not supported; give it in each row"));
    row_fields_note_unused(reader, &row);
    return value_each(&list, read_wrapped_row, &(Unwrapping){reader, wrapped, 0});
}

void row_documents_encode(RowReader *reader, Batch *batch) {
    int64_t cuts = reader->encoder ? text_encoder_cuts(reader->encoder) : 0;
    reader->batch = batch;
    batch->effects = 0;
    for (reader->row = batch->rows; reader->row < batch->rows + batch->row_count; reader->row++) {
        Status status = read_entry(reader);
        if (status != OK)
            add_fault(reader, status);
    }
    batch->cuts = reader->encoder ? text_encoder_cuts(reader->encoder) - cuts : 0;
}
