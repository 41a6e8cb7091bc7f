#include "data/corpus/parquet/parquet_server.h"

#include <algorithm>
#include <cstdio>
#include <parquet/column_reader.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>
#include <stdexcept>

#include "data/corpus/parquet/parquet_messages.h"

namespace {

template <typename Value>
void append(const Value &value, std::string &out) {
    out.append(reinterpret_cast<const char *>(&value), sizeof value);
}

// Bytes last only until the reader's next page, so the rows are taken one at a time.
template <typename Reader>
void write_cells(parquet::ColumnReader &column, int64_t skipped, int64_t count, std::string &out) {
    auto &reader = static_cast<Reader &>(column);
    if (reader.Skip(skipped) != skipped)
        throw std::runtime_error("a column ends early");
    for (int64_t row = 0; row < count; row++) {
        typename Reader::T value{};
        int16_t level;
        int64_t values;
        if (reader.ReadBatch(1, &level, nullptr, &value, &values) != 1)
            throw std::runtime_error("a column ends early");
        if constexpr (std::is_same_v<Reader, parquet::ByteArrayReader>) {
            append(CellHeader{values == 0, value.len}, out);
            out.append(reinterpret_cast<const char *>(value.ptr), value.len);
        } else {
            append(CellHeader{values == 0, value}, out);
        }
    }
}

// Of the pages before the first row, only the headers are read.
void write_from_group(parquet::RowGroupReader &group, int column, int64_t first, int64_t count,
                      std::string &out) {
    auto pages = group.GetColumnPageReader(column);
    bool reached = false;
    pages->set_data_page_filter([&](const parquet::DataPageStats &page) {
        reached = reached || page.num_values > first;
        first -= reached ? 0 : page.num_values;
        return !reached;
    });
    auto reader =
        parquet::ColumnReader::Make(group.metadata()->schema()->Column(column), std::move(pages));
    reader->HasNext(); // which runs the filter up to the page that is wanted
    switch (reader->type()) {
    case parquet::Type::BOOLEAN:
        return write_cells<parquet::BoolReader>(*reader, first, count, out);
    case parquet::Type::INT32: return write_cells<parquet::Int32Reader>(*reader, first, count, out);
    case parquet::Type::INT64: return write_cells<parquet::Int64Reader>(*reader, first, count, out);
    default: return write_cells<parquet::ByteArrayReader>(*reader, first, count, out);
    }
}

ColumnKind kind_of(const parquet::SchemaDescriptor &schema, const std::string &name) {
    int column = schema.ColumnIndex(name);
    if (column < 0)
        return schema.group_node()->FieldIndex(name) < 0 ? COLUMN_ABSENT : COLUMN_OF_OTHERS;
    if (schema.Column(column)->max_repetition_level() > 0)
        return COLUMN_OF_OTHERS;
    switch (schema.Column(column)->physical_type()) {
    case parquet::Type::BOOLEAN:
    case parquet::Type::INT32:
    case parquet::Type::INT64: return COLUMN_OF_INTEGERS;
    case parquet::Type::BYTE_ARRAY: return COLUMN_OF_BYTES;
    default: return COLUMN_OF_OTHERS;
    }
}

void write_column(parquet::ParquetFileReader &file, const std::string &name, int64_t first,
                  int64_t count, std::string &out) {
    const auto &metadata = *file.metadata();
    ColumnKind kind = kind_of(*metadata.schema(), name);
    append(int64_t{kind}, out);
    if (kind == COLUMN_ABSENT || kind == COLUMN_OF_OTHERS)
        return;
    for (int group = 0; count > 0; group++) {
        if (group == metadata.num_row_groups())
            throw std::runtime_error("it has fewer rows than it says");
        int64_t rows = metadata.RowGroup(group)->num_rows(), taken = std::min(count, rows - first);
        if (taken > 0) {
            write_from_group(*file.RowGroup(group), metadata.schema()->ColumnIndex(name), first,
                             taken, out);
            count -= taken;
        }
        first = std::max<int64_t>(0, first - rows);
    }
}

// The file is mapped, so that the pages which are passed over are never read.
ParquetReply answer(const ParquetRequest &request, const std::string &path,
                    const std::vector<std::string> &columns, std::string &out) {
    try {
        parquet::ReaderProperties properties;
        properties.set_page_checksum_verification(true);
        auto file = parquet::ParquetFileReader::OpenFile(path, true, properties);
        for (const auto &name : columns)
            write_column(*file, name, request.first, request.count, out);
        const auto &root = *file->metadata()->schema()->group_node();
        for (int i = 0; i < root.field_count(); i++)
            if (std::ranges::count(columns, root.field(i)->name()) == 0)
                out += root.field(i)->name() + '\0';
        return {false, file->metadata()->num_rows(), static_cast<int64_t>(out.size())};
    } catch (const std::exception &error) {
        out = error.what();
        out.resize(std::min(out.size(), out.find('\n')));
        return {true, 0, static_cast<int64_t>(out.size())};
    }
}

} // namespace

int serve_parquet_rows(const std::vector<std::string> &columns) {
    std::string out;
    for (ParquetRequest request; fread(&request, sizeof request, 1, stdin) == 1; out.clear()) {
        std::string path(static_cast<size_t>(request.path_bytes), '\0');
        if (fread(path.data(), 1, path.size(), stdin) != path.size())
            return 1;
        ParquetReply reply = answer(request, path, columns, out);
        if (fwrite(&reply, sizeof reply, 1, stdout) != 1 ||
            fwrite(out.data(), 1, out.size(), stdout) != out.size() || fflush(stdout) != 0)
            return 1;
    }
    return 0;
}
