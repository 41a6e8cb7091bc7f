// tessera-arrow parquet|arrow-file|arrow-stream COLUMN... -- COLUMN... -- COLUMN...
//
// Writes the named columns of the table on standard input as JSON Lines. It must have one of the
// first group. Of the last group, it writes only whether they hold anything. Other columns are not
// read, and appear now and then as empty objects, so that their names are known. A table that
// cannot be read gives a line on standard error, and status 2.
#include <algorithm>
#include <arrow/api.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/visit_array_inline.h>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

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

void write_value(const arrow::Array &array, int64_t row, std::string &out);

// What no row can use, such as a date, becomes an empty object, which is refused where it matters.
struct ValueWriter {
    int64_t row;
    std::string &out;

    template <typename Array>
    arrow::Status Visit(const Array &array) {
        using Type = typename Array::TypeClass;
        if constexpr (arrow::is_base_binary_type<Type>::value ||
                      std::is_base_of_v<arrow::BinaryViewType, Type>) {
            write_string(array.GetView(row), out);
        } else if constexpr (arrow::is_integer_type<Type>::value ||
                             std::is_same_v<Type, arrow::FloatType> ||
                             std::is_same_v<Type, arrow::DoubleType>) {
            char digits[32];
            if (std::isfinite(static_cast<double>(array.Value(row))))
                out.append(digits, std::to_chars(digits, std::end(digits), array.Value(row)).ptr);
            else
                out += "null";
        } else if constexpr (std::is_same_v<Type, arrow::BooleanType>) {
            out += array.Value(row) ? "true" : "false";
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
                write_value(*array.field(i), row, out += ':');
            }
            out += '}';
        } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
            write_value(*array.dictionary(), array.GetValueIndex(row), out);
        } else {
            out += "{}";
        }
        return arrow::Status::OK();
    }
};

void write_value(const arrow::Array &array, int64_t row, std::string &out) {
    ValueWriter writer{row, out};
    if (array.IsNull(row) || !arrow::VisitArrayInline(array, &writer).ok())
        out += "null";
}

bool has(const Names &names, const std::string &name) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

struct Columns {
    Names needed, written, measured, unread;

    bool wants(const std::string &name) const { return has(written, name) || has(measured, name); }

    arrow::Status check(const arrow::Schema &schema) {
        for (const std::string &name : schema.field_names())
            if (!wants(name))
                unread.push_back(name);
        std::string present;
        for (const std::string &name : schema.field_names()) {
            if (has(needed, name))
                return arrow::Status::OK();
            present += (present.empty() ? "" : ", ") + name;
        }
        return arrow::Status::KeyError("there is no field \"", needed.front(), "\"; the table has ",
                                       present, ". Name one with --field");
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
            write_value(*batch.column(i), row, out += ':');
        else
            out += holds_anything(*batch.column(i), row) ? ":true" : ":null";
    }
    for (size_t i = 0; row == 0 && i < columns.unread.size(); i++) {
        write_string(columns.unread[i], out += ',');
        out += ":{}";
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

} // namespace

int main(int count, char **arguments) {
    if (count < 3) {
        fputs("tessera-arrow is run by tessera prepare\n", stderr);
        return 1;
    }
    Names given(arguments + 2, arguments + count);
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
    fprintf(stderr, status.IsKeyError() ? "%s\n" : "the table is cut short or damaged: %s\n",
            status.message().c_str());
    return 2;
}
