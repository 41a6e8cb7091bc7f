// tessera-arrow parquet|arrow-file|arrow-stream COLUMN... -- COLUMN... -- COLUMN...
//
// Writes the named columns of the table on standard input as JSON Lines. It must have one of the
// first group. Of the last group, it writes only whether they hold anything. Other columns are not
// read, and appear now and then as empty strings or objects, so that their names are known. A table
// that cannot be read gives a line on standard error, and status 2. One without a column of the
// first group gives status 3, and then a line for each column of text or messages, after a 't' or a
// 'c'.
//
// Its other command, parquet-rows, is in parquet/parquet_messages.h.
#include <algorithm>
#include <arrow/api.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/visit_array_inline.h>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

// After the libraries' headers, which use the name of its macro fail().
#include "data/corpus/json/json_row.h"
#include "data/corpus/parquet/parquet_messages.h"
#include "data/corpus/parquet/parquet_server.h"

namespace {

using Names = std::vector<std::string>;
using File = std::shared_ptr<arrow::io::RandomAccessFile>;
constexpr int64_t BATCH_ROWS = 256, BUFFER_BYTES = 1 << 20;

void write_string(std::string_view text, std::string &out) {
    out += '"';
    size_t done = 0;
    for (size_t at = 0; at < text.size(); at++) {
        unsigned char byte = text[at];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        out.append(text, done, at - done);
        done = at + 1;
        if (byte >= ' ' || byte == '\n')
            out += {'\\', byte == '\n' ? 'n' : text[at]};
        else
            out += {'\\', 'u', '0', '0', char('0' + byte / 16), "0123456789abcdef"[byte % 16]};
    }
    out.append(text, done) += '"';
}

// What no row can use, such as a date, is written as `unusable`, to be refused where it matters.
void write_value(const arrow::Array &array, int64_t row, std::string &out,
                 const char *unusable = LOST_NUMBER_TEXT);

// Python's json module tells 2.0 from 2, and so do chat templates.
template <typename Number>
void write_number(Number number, std::string &out) {
    char digits[32];
    if (!std::isfinite(static_cast<double>(number))) {
        out += "null";
        return;
    }
    std::string_view text(digits, std::to_chars(digits, std::end(digits), number).ptr);
    out += text;
    if (std::is_floating_point_v<Number> && text.find_first_of(".e") == text.npos)
        out += ".0";
}

// The datasets library stores what has no one type as JSON. It is written on one line.
void write_json(const arrow::Array &storage, int64_t row, std::string &out) {
    auto scalar = storage.GetScalar(row);
    std::string text = scalar.ok() ? (*scalar)->ToString() : "";
    std::replace(text.begin(), text.end(), '\n', ' ');
    out += text;
}

void write_map(const arrow::MapArray &map, int64_t row, std::string &out) {
    out += '{';
    for (int64_t i = 0; i < map.value_length(row); i++) {
        auto key = map.keys()->GetScalar(map.value_offset(row) + i);
        write_string(key.ok() ? (*key)->ToString() : "", i ? out += ',' : out);
        write_value(*map.items(), map.value_offset(row) + i, out += ':');
    }
    out += '}';
}

struct ValueWriter {
    int64_t row;
    std::string &out;
    const char *unusable;

    template <typename Array>
    arrow::Status Visit(const Array &array) {
        using Type = typename Array::TypeClass;
        if constexpr (arrow::is_base_binary_type<Type>::value ||
                      std::is_base_of_v<arrow::BinaryViewType, Type>) {
            write_string(array.GetView(row), out);
        } else if constexpr (arrow::is_integer_type<Type>::value ||
                             std::is_same_v<Type, arrow::FloatType> ||
                             std::is_same_v<Type, arrow::DoubleType>) {
            write_number(array.Value(row), out);
        } else if constexpr (std::is_same_v<Type, arrow::BooleanType>) {
            out += array.Value(row) ? "true" : "false";
        } else if constexpr (std::is_same_v<Type, arrow::MapType>) {
            write_map(array, row, out);
        } else if constexpr (std::is_base_of_v<arrow::BaseListType, Type>) {
            out += '[';
            const arrow::Array &values = *array.values();
            for (int64_t i = 0; i < array.value_length(row); i++)
                write_value(values, array.value_offset(row) + i, i ? out += ',' : out);
            out += ']';
        } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
            out += '{';
            for (int i = 0; i < array.num_fields(); i++) {
                write_string(array.type()->field(i)->name(), i ? out += ',' : out);
                if (array.field(i)->IsNull(row))
                    out += ":" FILLED_NULL_TEXT;
                else
                    write_value(*array.field(i), row, out += ':');
            }
            out += '}';
        } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
            write_value(*array.dictionary(), array.GetValueIndex(row), out, unusable);
        } else if constexpr (std::is_same_v<Type, arrow::ExtensionType>) {
            if (array.extension_type()->extension_name() == "arrow.json")
                write_json(*array.storage(), row, out);
            else
                out += unusable;
        } else {
            out += unusable;
        }
        return arrow::Status::OK();
    }
};

void write_value(const arrow::Array &array, int64_t row, std::string &out, const char *unusable) {
    ValueWriter writer{row, out, unusable};
    if (array.IsNull(row) || !arrow::VisitArrayInline(array, &writer).ok())
        out += "null";
}

bool has(const Names &names, const std::string &name) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_text(const arrow::DataType &type) {
    return arrow::is_string(type.id()) || type.id() == arrow::Type::STRING_VIEW;
}

bool is_chat(const arrow::DataType &type) {
    return arrow::is_list_like(type.id()) && type.field(0)->type()->id() == arrow::Type::STRUCT;
}

struct Columns {
    Names needed, written, measured;
    arrow::FieldVector unread;

    bool wants(const std::string &name) const { return has(written, name) || has(measured, name); }

    arrow::Status check(const arrow::Schema &schema) {
        for (const auto &field : schema.fields())
            if (!wants(field->name()))
                unread.push_back(field);
        std::string present, kinds;
        for (const auto &field : schema.fields()) {
            if (has(needed, field->name()))
                return arrow::Status::OK();
            present += (present.empty() ? "" : ", ") + field->name();
            if (is_text(*field->type()) || is_chat(*field->type()))
                kinds += (is_text(*field->type()) ? "\nt" : "\nc") + field->name();
        }
        return arrow::Status::KeyError("there is no field \"", needed.front(), "\"; the table has ",
                                       present, kinds);
    }
};

bool holds_anything(const arrow::Array &array, int64_t row) {
    if (array.IsNull(row))
        return false;
    if (array.type_id() == arrow::Type::LIST)
        return static_cast<const arrow::ListArray &>(array).value_length(row) > 0;
    return array.type_id() != arrow::Type::STRING ||
           static_cast<const arrow::StringArray &>(array).value_length(row) > 0;
}

void write_row(const arrow::RecordBatch &batch, int64_t row, const Columns &columns,
               const std::vector<bool> &whole, std::string &out) {
    out += '{';
    for (int i = 0; i < batch.num_columns(); i++) {
        write_string(batch.column_name(i), i ? out += ',' : out);
        if (whole[i])
            write_value(*batch.column(i), row, out += ':', "{}");
        else
            out += holds_anything(*batch.column(i), row) ? ":true" : ":null";
    }
    for (size_t i = 0; row == 0 && i < columns.unread.size(); i++) {
        write_string(columns.unread[i]->name(), out += ',');
        out += is_text(*columns.unread[i]->type()) ? ":\"\"" : ":{}";
    }
    out += "}\n";
}

arrow::Status write_batch(const arrow::RecordBatch &batch, const Columns &columns) {
    std::vector<int> kept;
    for (int i = 0; i < batch.num_columns(); i++)
        if (columns.wants(batch.column_name(i)))
            kept.push_back(i);
    ARROW_ASSIGN_OR_RAISE(auto chosen, batch.SelectColumns(kept));
    // Text that is not UTF-8 goes on, to be refused with its row.
    arrow::Status valid = chosen->ValidateFull();
    if (!valid.ok() && valid.message().find("Invalid UTF8") == std::string::npos)
        return valid;
    std::vector<bool> whole;
    for (int i : kept)
        whole.push_back(has(columns.written, batch.column_name(i)));
    std::string line;
    for (int64_t row = 0; row < chosen->num_rows(); row++, line.clear()) {
        write_row(*chosen, row, columns, whole, line);
        if (fwrite(line.data(), 1, line.size(), stdout) != line.size())
            return arrow::Status::IOError("cannot write");
    }
    return arrow::Status::OK();
}

arrow::Status write_batches(arrow::RecordBatchReader &reader, const Columns &columns) {
    for (auto batch : reader) {
        ARROW_RETURN_NOT_OK(batch);
        ARROW_RETURN_NOT_OK(write_batch(**batch, columns));
    }
    return arrow::Status::OK();
}

// A page at a time, however large the row groups are.
arrow::Status write_parquet(const File &file, Columns &columns) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_buffer_size(BUFFER_BYTES);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);
    batches.set_arrow_extensions_enabled(true);
    batches.set_batch_size(BATCH_ROWS);
    parquet::arrow::FileReaderBuilder builder;
    ARROW_RETURN_NOT_OK(builder.Open(file, pages));
    ARROW_ASSIGN_OR_RAISE(auto reader, builder.properties(batches)->Build());
    std::shared_ptr<arrow::Schema> schema;
    ARROW_RETURN_NOT_OK(reader->GetSchema(&schema));
    ARROW_RETURN_NOT_OK(columns.check(*schema));
    auto metadata = reader->parquet_reader()->metadata();
    std::vector<int> leaves;
    for (int i = 0; i < metadata->num_columns(); i++)
        if (columns.wants(metadata->schema()->GetColumnRoot(i)->name()))
            leaves.push_back(i);
    for (int group = 0; group < metadata->num_row_groups(); group++) {
        ARROW_ASSIGN_OR_RAISE(auto rows, reader->GetRecordBatchReader({group}, leaves));
        ARROW_RETURN_NOT_OK(write_batches(*rows, columns));
    }
    return arrow::Status::OK();
}

arrow::Status write_table(const std::string &format, Columns &columns) {
    ARROW_ASSIGN_OR_RAISE(File file, arrow::io::ReadableFile::Open(fileno(stdin)));
    if (format == "parquet")
        return write_parquet(file, columns);
    if (format == "arrow-stream") {
        ARROW_ASSIGN_OR_RAISE(auto reader, arrow::ipc::RecordBatchStreamReader::Open(file));
        ARROW_RETURN_NOT_OK(columns.check(*reader->schema()));
        return write_batches(*reader, columns);
    }
    ARROW_ASSIGN_OR_RAISE(auto reader, arrow::ipc::RecordBatchFileReader::Open(file));
    ARROW_RETURN_NOT_OK(columns.check(*reader->schema()));
    for (int i = 0; i < reader->num_record_batches(); i++) {
        ARROW_ASSIGN_OR_RAISE(auto batch, reader->ReadRecordBatch(i));
        ARROW_RETURN_NOT_OK(write_batch(*batch, columns));
    }
    return arrow::Status::OK();
}

/* Parquet's reader passes some failures on as text alone. */
bool is_out_of_memory(const arrow::Status &status) {
    for (const char *words : {"bad_alloc", "alloc of size"})
        if (status.message().find(words) != std::string::npos)
            return true;
    return status.IsOutOfMemory();
}

} // namespace

int main(int count, char **arguments) {
    if (count < 3) {
        fputs("tessera-arrow is run by tessera\n", stderr);
        return 1;
    }
    Names given(arguments + 2, arguments + count);
    if (arguments[1] == std::string(PARQUET_ROWS_COMMAND))
        return serve_parquet_rows(given);
    auto first = std::find(given.begin() + 1, given.end(), "--");
    auto second = std::find(first + (first != given.end()), given.end(), "--");
    Columns columns{{given.begin(), first}, {given.begin(), second}, {second, given.end()}, {}};
    static char buffer[1 << 16];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    arrow::Status status;
    try {
        status = write_table(arguments[1], columns);
    } catch (const std::exception &error) {
        status = arrow::Status::Invalid(error.what());
    }
    if (status.ok())
        return fflush(stdout) != 0;
    if (is_out_of_memory(status)) {
        fputs("out of host memory\n", stderr);
        return 1;
    }
    fprintf(stderr, status.IsKeyError() ? "%s\n" : "the table is cut short or damaged: %s\n",
            status.message().c_str());
    return status.IsKeyError() ? 3 : 2;
}
