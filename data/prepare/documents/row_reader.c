#include "data/prepare/documents/row_reader.h"

#include "data/corpus/json/json_repair.h"

Document *row_reader_end_document(RowReader *reader) {
    Batch *batch = reader->batch;
    APPEND(batch->documents, batch->document_count) =
        (Document){(int)(reader->row - batch->rows), reader->kind, batch->ids.count,
                   .unwanted = reader->unwanted, .omissions = reader->omissions};
    return &batch->documents[batch->document_count - 1];
}

Status row_reader_check_text(const RowReader *reader, const char *text, int64_t bytes) {
    if (reader->repairs.half_pairs && json_repair_had_half_pair(text, bytes))
        return fail(ERROR_INPUT, "invalid Unicode: the text has half of a surrogate pair, such as "
                                 "a \\ud83d that was cut from its emoji");
    return OK;
}

Status row_reader_encode_marked(RowReader *reader, const Marked *marked) {
    TRY(row_reader_check_text(reader, marked->text.data, marked->text.bytes));
    return marked_encode(marked, reader->encoder, &reader->batch->ids, &reader->batch->mask);
}
