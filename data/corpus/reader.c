#include "data/corpus/reader.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "data/corpus/columnar.h"
#include "data/corpus/frame_csv.h"
#include "data/corpus/frame_rows.h"
#include "data/corpus/frame_text.h"
#include "data/corpus/json/field_names.h"
#include "data/corpus/streams/container.h"
#include "data/corpus/streams/encoding.h"
#include "data/corpus/streams/gzip.h"
#include "data/corpus/streams/zstd.h"
#include "data/formats/token_file.h"
#include "data/selection/corpus_files.h"

#define JSON_SUFFIXES ".json", ".jsonl", ".ndjson", ".jsonlines"

enum { SAMPLE_BYTES = 1 << 16, EMPTY_TAR_BYTES = 10240 };

typedef struct {
    Stream *stream;
    const char *name;
    int descriptor; /* if the stream is a whole regular file, or else -1 */
    int depth;
    Feed *feed;
} Layer;

typedef struct Format {
    const char *name;
    Status (*read)(const Layer *layer, const struct Format *format);
    int offset;
    const char *magic;
    int magic_bytes;
} Format;

static Status read_layer(const Layer *layer);

static Status named(const Layer *layer, Status status) {
    return error_context(status, "%s", layer->name);
}

static Status read_inner(const Layer *outer, const char *name, StreamPull pull, void *context) {
    Stream stream = {.pull = pull, .context = context};
    Status status = read_layer(&(Layer){&stream, name, -1, outer->depth + 1, outer->feed});
    stream_free(&stream);
    return status;
}

static Status read_gzip(const Layer *layer, const Format *format) {
    (void)format;
    Gzip gzip = {.packed = layer->stream};
    Status status = read_inner(layer, layer->name, gzip_pull, &gzip);
    gzip_close(&gzip);
    return status;
}

static Status read_zstd(const Layer *layer, const Format *format) {
    (void)format;
    Zstd zstd = {.packed = layer->stream};
    Status status = read_inner(layer, layer->name, zstd_pull, &zstd);
    zstd_close(&zstd);
    return status;
}

static Status read_members(const Layer *layer, Container *container) {
    for (SelectedArchive archive = {.name = layer->name};;) {
        const char *member;
        TRY(named(layer, container_next(container, &member)));
        if (!member) {
            selection_end_archive(layer->feed->selection, &archive);
            return OK;
        }
        if (container->kind == CONTAINER_COMPRESSED)
            return read_inner(layer, layer->name, container_pull, container);
        if (corpus_files_ignore(member) ||
            !selection_takes_member(layer->feed->selection, &archive, member))
            continue;
        Status status = read_inner(layer, path_format("%s:%s", layer->name, member).text,
                                   container_pull, container);
        TRY(container->broken ? status : feed_bad_file(layer->feed, status));
    }
}

static Status read_container(const Layer *layer, const Format *format) {
    ContainerKind kind = strcmp(format->name, "tar") == 0   ? CONTAINER_TAR
                         : strcmp(format->name, "zip") == 0 ? CONTAINER_ZIP
                                                            : CONTAINER_COMPRESSED;
    Container container;
    Status status = named(
        layer, container_open(kind, format->name, layer->stream, layer->descriptor, &container));
    if (status == OK)
        status = read_members(layer, &container);
    container_close(&container);
    return status;
}

static Status read_table(const Layer *layer, const Format *format) {
    layer->feed->source = (Source){path_format("%s", layer->name), "row", UTF8, true};
    return columnar_read(format->name, layer->stream, layer->descriptor, layer->feed);
}

static Status read_nothing(const Layer *layer, const Format *format) {
    (void)layer, (void)format;
    return OK;
}

static Status refuse_tokens(const Layer *layer, const Format *format) {
    return fail(ERROR_INPUT, "%s is in %s format, which train reads as it is: give it to --data",
                layer->name, format->name);
}

static Status refuse_unknown(const Layer *layer, const Format *format) {
    return fail(ERROR_INPUT, "%s is a %s file, which prepare does not read; unpack or convert it",
                layer->name, format->name);
}

#define MAGIC(text) (text), sizeof(text) - 1

static const Format formats[] = {
    {"tar", read_container, 257, MAGIC("ustar\0")},
    {"tar", read_container, 257, MAGIC("ustar  \0")},
    {"gzip", read_gzip, 0, MAGIC("\x1F\x8B")},
    {"zstd", read_zstd, 0, MAGIC("\x28\xB5\x2F\xFD")},
    {"zstd", read_zstd, 0, MAGIC("\x50\x2A\x4D\x18")},
    {"xz", read_container, 0, MAGIC("\xFD\x37zXZ\0")},
    {"bzip2", read_container, 4, MAGIC("1AY&SY")},
    {"bzip2", read_container, 4, MAGIC("\x17\x72\x45\x38\x50\x90")},
    {"lz4", read_container, 0, MAGIC("\x04\x22\x4D\x18")},
    {"zip", read_container, 0, MAGIC("PK\3\4")},
    {"empty zip", read_nothing, 0, MAGIC("PK\5\6")},
    {COLUMNAR_PARQUET, read_table, 0, MAGIC("PAR1\x15")},
    {COLUMNAR_ARROW_FILE, read_table, 0, MAGIC("ARROW1\0\0")},
    {COLUMNAR_ARROW_STREAM, read_table, 0, MAGIC("\xFF\xFF\xFF\xFF")},
    {"HDF5", refuse_tokens, 0, MAGIC("\x89HDF")},
    {"NumPy", refuse_tokens, 0, MAGIC("\x93NUMPY")},
    {"Megatron", refuse_tokens, 0, MAGIC("MMIDIDX\0")},
    {"7z", refuse_unknown, 0, MAGIC("7z\xBC\xAF")},
    {"RAR", refuse_unknown, 0, MAGIC("Rar!\x1A")},
    {"PDF", refuse_unknown, 0, MAGIC("%PDF-1.")},
};

/* Without the suffixes of compression. */
static Path unpacked_name(const char *name) {
    static const char *const packings[] = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".lz4"};
    Path bare = path_format("%s", name);
    for (int i = 0; i < COUNT_OF(packings); i++)
        if (path_has_suffix(bare.text, packings[i]))
            bare.text[strlen(bare.text) - strlen(packings[i])] = '\0';
    return bare;
}

static bool is_named(const char *name, const char *const *suffixes) {
    Path bare = unpacked_name(name);
    while (*suffixes && !path_has_suffix(bare.text, *suffixes))
        suffixes++;
    return *suffixes;
}

#define IS_NAMED(name, ...) is_named((name), NAMES(__VA_ARGS__))

static bool mentions_a_field(Stream *stream, const Feed *feed) {
    Names names = {0};
    bool found = false;
    stream_fill(stream, SAMPLE_BYTES);
    columns_list_content(feed->columns, &names);
    for (int i = 0; i < names.count && !found; i++) {
        Path key = path_format("\"%s\":", names.items[i]);
        found = (!feed->tables_as_text || feed->columns->content ||
                 name_is_among(names.items[i], NAMES(CERTAIN_FIELDS))) &&
                memmem(stream->data, (size_t)min64(stream->bytes, SAMPLE_BYTES), key.text,
                       strlen(key.text));
    }
    names_free(&names);
    return found;
}

/* A name counts where the content may mislead: in rows whose first is malformed, and in prose that
 * opens with a piece of JSON. */
static bool holds_rows(const Layer *layer, Stream *stream) {
    if (IS_NAMED(layer->name, JSON_SUFFIXES))
        return true;
    if (IS_NAMED(layer->name, ".txt", ".text", ".md"))
        return begins_like_rows(stream) && mentions_a_field(stream, layer->feed);
    return layer->feed->columns->content || begins_like_rows(stream);
}

/* A spreadsheet's "Unicode text" is TSV in a file named .txt. */
static bool holds_csv(const Layer *layer, Stream *stream) {
    if (layer->feed->tables_as_text || IS_NAMED(layer->name, JSON_SUFFIXES, ".md") ||
        begins_like_rows(stream))
        return false;
    return IS_NAMED(layer->name, ".csv", ".tsv") || begins_like_csv(stream, layer->feed->columns);
}

static Status read_utf8(const Layer *layer, Stream *stream) {
    if (layer->feed->tables_as_text && IS_NAMED(layer->name, ".csv", ".tsv"))
        log_warning("%s is read as plain text, as by the earlier version that began this run; "
                    "--reset data reads its rows",
                    layer->name);
    if (holds_csv(layer, stream))
        return frame_csv(stream, IS_NAMED(layer->name, ".tsv", ".txt"), layer->feed);
    return (holds_rows(layer, stream) ? frame_rows : frame_text)(stream, layer->feed);
}

static Status read_characters(const Layer *layer) {
    const char *encoding = encoding_detect(layer->stream);
    layer->feed->source = (Source){path_format("%s", layer->name), "line", encoding, false};
    if (strcmp(encoding, UTF8) == 0)
        return read_utf8(layer, layer->stream);
    Converter converter;
    TRY(converter_open(layer->stream, encoding, &converter));
    Stream converted = {.pull = converter_pull, .context = &converter};
    Status status = read_utf8(layer, &converted);
    stream_free(&converted);
    converter_close(&converter);
    return status;
}

/* A tar file of no members is a few blocks of them. */
static bool is_nuls(const Layer *layer) {
    Stream *stream = layer->stream;
    if (!STREAM_STARTS(stream, "\0") ||
        (!stream_fill(stream, EMPTY_TAR_BYTES + 1) && IS_NAMED(layer->name, ".tar", ".tgz")))
        return false;
    size_t bytes = (size_t)min64(stream->bytes, EMPTY_TAR_BYTES + 1);
    return memcmp(stream->data, stream->data + 1, bytes - 1) == 0;
}

static Status read_layer(const Layer *layer) {
    if (layer->depth > MAX_LAYERS)
        return fail(ERROR_INPUT, "%s has more than %d layers of archives and compression",
                    layer->name, MAX_LAYERS);
    if (!layer->feed->selection->reading.legacy && is_nuls(layer))
        return fail(ERROR_INPUT, "%s " FILLED_WITH_NULS, layer->name);
    for (const Format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (stream_has(layer->stream, format->offset, format->magic, format->magic_bytes))
            return format->read(layer, format);
    /* Old, empty or broken ones, which lack the usual first bytes. */
    if (IS_NAMED(layer->name, ".tar", ".tgz"))
        return read_container(layer, &(Format){.name = "tar"});
    if (IS_NAMED(layer->name, ".zip"))
        return read_container(layer, &(Format){.name = "zip"});
    if (IS_NAMED(layer->name, ".parquet"))
        return read_table(layer, &(Format){.name = COLUMNAR_PARQUET});
    if (IS_NAMED(layer->name, ".arrow"))
        return read_table(layer, &(Format){.name = COLUMNAR_ARROW_STREAM});
    /* Only its first bytes make a file HDF5. */
    const TokenFormat *tokens = token_file_format_by_name(unpacked_name(layer->name).text);
    if (tokens && tokens != &hdf5_format)
        return refuse_tokens(layer, &(Format){.name = "a token"});
    return read_characters(layer);
}

Status reader_read(int descriptor, const char *name, Feed *feed) {
    struct stat info;
    bool whole = fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode) &&
                 lseek(descriptor, 0, SEEK_CUR) == 0;
    Stream stream = {.pull = stream_pull_descriptor, .context = &descriptor};
    Status status = read_layer(&(Layer){&stream, name, whole ? descriptor : -1, 0, feed});
    stream_free(&stream);
    return feed_bad_file(feed, status);
}
