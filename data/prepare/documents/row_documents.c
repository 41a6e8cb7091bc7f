#include "data/prepare/documents/row_documents.h"

#include "data/corpus/json/row_syntax.h"
#include "data/corpus/json/row_wrapper.h"
#include "data/prepare/documents/chat_row.h"
#include "data/prepare/documents/row_fields.h"
#include "data/prepare/documents/token_row.h"

static Status need_tokenizer(RowReader *reader) {
    reader->fatal = !reader->encoder;
    return reader->encoder ? OK : fail(ERROR_INPUT, NEEDS_TOKENIZER);
}

static Status read_text(RowReader *reader, const Value *text) {
    Ids *ids = &reader->batch->ids;
    int64_t start = ids->count;
    reader->kind = DOCUMENT_TEXT;
    TRY(need_tokenizer(reader));
    if (text->number == 0)
        return OK;
    TRY(row_reader_check_text(reader, text->text, text->number));
    TRY(text_encode(reader->encoder, text->text, text->number, true, ids));
    text_wrap(&reader->settings->ends, ids, NULL, start);
    return OK;
}

static Status read_completion(RowReader *reader, const Value *row) {
    Value prompt = row_use(reader, row, "prompt"), completion = row_use(reader, row, "completion");
    Batch *batch = reader->batch;
    int64_t start = batch->ids.count;
    TRY(need_tokenizer(reader));
    if (prompt.kind != VALUE_STRING || completion.kind != VALUE_STRING ||
        reader->settings->completions_as_chat)
        return chat_row_read(reader, row, "prompt", "completion");
    Value system;
    TRY(row_system_prompt(reader, row, &system));
    if (system.kind)
        return fail(ERROR_INPUT, "a plain prompt and completion have no place for the row's system "
                                 "prompt; give --chat-template, or make them messages");
    reader->kind = DOCUMENT_COMPLETION;
    Marked marked = {0};
    text_add(&marked.text, prompt.text, prompt.number);
    marked_toggle(&marked);
    text_add(&marked.text, completion.text, completion.number);
    Status status = row_reader_encode_marked(reader, &marked);
    marked_free(&marked);
    TRY(status);
    text_wrap(&reader->settings->ends, &batch->ids, &batch->mask, start);
    return OK;
}

static Status add_key(void *context, const char *name, const Value *value) {
    (void)value;
    Path *keys = context;
    if (strlen(keys->text) < 200)
        *keys = path_format("%s%s%.*s", keys->text, keys->text[0] ? ", " : "",
                            (int)min64((int64_t)strcspn(name, "\r\n"), 60), name);
    return OK;
}

static Status no_such_field(const Value *row, const char *field) {
    Path keys = {""};
    value_each_field(row, add_key, &keys);
    return fail(ERROR_INPUT, "the field \"%s\" is missing; the row has %s. Name one with --field",
                field, keys.text[0] ? keys.text : "none");
}

static Status note_kind(void *kinds, const Value *item) {
    *(unsigned *)kinds |= 1u << item->kind;
    return OK;
}

static Status read_field(RowReader *reader, const Value *row, const char *field) {
    Value value = row_use(reader, row, field);
    if (value.kind == VALUE_ABSENT)
        return no_such_field(row, field);
    if (value.kind == VALUE_STRING)
        return read_text(reader, &value);
    if (value.kind != VALUE_LIST)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not text, messages or ids", field,
                    value_described(&value));
    unsigned kinds = 0;
    value_each(&value, note_kind, &kinds);
    if (kinds == 1u << VALUE_STRING)
        return fail(ERROR_INPUT,
                    "the field \"%s\" is a list of strings; make each a row, as with: jq -c "
                    "'{text: .%s[]}'",
                    field, field);
    if (!(kinds & 1u << VALUE_OBJECT))
        return token_row_read(reader, row, field);
    TRY(need_tokenizer(reader));
    return chat_row_read(reader, row, NULL, field);
}

static bool has(const Value *row, const char *field) {
    Value value = value_field(row, field);
    return value_is_given(&value);
}

/* Ids beside their text may be another tokenizer's, so they count only where the text cannot. */
static bool needs_ids(const RowReader *reader, const Value *row) {
    static const char *const records[] = {"loss_mask",       "completion_mask",
                                          "assistant_masks", "assistant_tokens_mask",
                                          "seq_lengths",     "cu_seqlens"};
    bool needed = !has(row, "text") || has(row, "labels") || !reader->encoder;
    for (int i = 0; i < COUNT_OF(records) && !reader->settings->legacy; i++)
        needed = needed || has(row, records[i]);
    return needed;
}

static Status read_content(RowReader *reader, const Value *row, const char *field) {
    if (field)
        return read_field(reader, row, field);
    if (has(row, "input_ids") && needs_ids(reader, row))
        return token_row_read(reader, row, "input_ids");
    if (has(row, "messages")) {
        TRY(need_tokenizer(reader));
        return chat_row_read(reader, row, NULL, "messages");
    }
    if (has(row, "prompt") && has(row, "completion"))
        return read_completion(reader, row);
    if (has(row, "prompt") && !has(row, "text"))
        return no_such_field(row, "completion");
    Value text = row_use(reader, row, "text");
    if (text.kind == VALUE_ABSENT)
        return no_such_field(row, "text");
    if (text.kind != VALUE_STRING)
        return fail(ERROR_INPUT, "the field \"text\" is %s, not a string", value_described(&text));
    return read_text(reader, &text);
}

static void add_fault(RowReader *reader, Status status) {
    row_reader_end_document(reader)->fault =
        fault_of(status, reader->fatal || status != ERROR_INPUT);
}

static Status at_line(const RowReader *reader, Status status) {
    const Source *source = &reader->batch->source;
    return error_context(status, "%s: %s %lld", source->name.text, source->unit,
                         (long long)reader->row->line);
}

/* Leaves the batch as it was if it fails. */
static Status read_row(RowReader *reader, const Value *row, const char *field) {
    Batch *batch = reader->batch;
    int64_t ids = batch->ids.count, documents = batch->document_count;
    reader->unwanted = reader->fatal = false;
    reader->used_count = 0;
    Status status = read_content(reader, row, field);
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
    TRY(row_syntax_parse(reader->parser, reader->batch, reader->row,
                         legacy ? NULL : &reader->half_pairs, &row));
    if (!legacy)
        TRY(at_line(reader, row_wrapper_find(&row, reader->settings->field, &wrapped)));
    if (!wrapped.list)
        return at_line(reader, read_row(reader, &row, reader->settings->field));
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
    for (reader->row = batch->rows; reader->row < batch->rows + batch->row_count; reader->row++) {
        Status status = read_entry(reader);
        if (status != OK)
            add_fault(reader, status);
    }
    batch->cuts = reader->encoder ? text_encoder_cuts(reader->encoder) - cuts : 0;
}
