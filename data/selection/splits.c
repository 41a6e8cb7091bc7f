#include "data/selection/splits.h"

#include <fnmatch.h>
#include <string.h>

#include "base/numbers.h"

#define SEPARATORS "-._ 0123456789"
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *const keywords[][7] = {
    [SPLIT_TRAIN] = {"train", "training"},
    [SPLIT_VALIDATION] = {"validation", "valid", "val", "dev", "holdout", "heldout"},
    [SPLIT_TEST] = {"test", "testing", "eval", "evaluation"}};

typedef enum { KIND_ROWS, KIND_TOKENS, KIND_PROSE, KIND_FOLDER, KIND_OTHER } Kind;

typedef struct {
    Kind kind;
    DataSplit split;
    bool alone;   /* "blood test.txt" may name a split, and "test.txt" does */
    bool certain; /* so does any file of rows or tokens that has the word */
} Entry;

static bool is_one_of(const char *text, size_t length, const char *const *words) {
    for (; *words; words++)
        if (strlen(*words) == length && strncasecmp(text, *words, length) == 0)
            return true;
    return false;
}

static DataSplit split_of_word(const char *word, size_t length) {
    for (int split = 0; split < COUNT_OF(keywords); split++)
        if (is_one_of(word, length, keywords[split]))
            return (DataSplit)split;
    return SPLIT_UNNAMED;
}

/* The last such word counts, as in training_data_test. Sets `alone` if the name says nothing else.
 */
static DataSplit read_words(const char *name, bool *alone) {
    DataSplit found = SPLIT_UNNAMED;
    *alone = true;
    for (size_t length; *(name += strspn(name, SEPARATORS)); name += length) {
        length = strcspn(name, SEPARATORS);
        DataSplit split = split_of_word(name, length);
        found = split == SPLIT_UNNAMED ? found : split;
        *alone &= split != SPLIT_UNNAMED ||
                  is_one_of(name, length, WORDS("of", "data", "set", "split", "part", "shard"));
    }
    return found;
}

DataSplit split_of_name(const char *name) {
    return read_words(name, &(bool){false});
}

bool split_is_parquet(const char *path) {
    const char *dot = strrchr(path, '.'), *binned = ".parquet_";
    if (!dot || !starts_with(dot, binned))
        return path_has_suffix(path, ".parquet");
    const char *bin = dot + strlen(binned);
    return *bin && !bin[strspn(bin, "0123456789")];
}

/* Cuts the suffix off `name`, and that of compression. */
static Kind cut_suffix(Path *name) {
    char *dot = strrchr(name->text, '.');
    const char *suffix = dot ? dot + 1 : "";
    size_t length = strlen(suffix);
    if (!dot || split_of_word(suffix, length) != SPLIT_UNNAMED) /* corpus.train */
        return KIND_PROSE;
    bool is_parquet = split_is_parquet(dot);
    *dot = '\0';
    if (is_one_of(suffix, length, WORDS("gz", "gzip", "zst", "zstd", "xz", "bz2", "lz4")))
        return cut_suffix(name);
    if (is_parquet || is_one_of(suffix, length,
                                WORDS("json", "jsonl", "ndjson", "jsonlines", "arrow", "csv", "tsv",
                                      "tar", "tgz", "zip")))
        return KIND_ROWS;
    if (is_one_of(suffix, length, WORDS("bin", "npy", "h5", "hdf5", "ds")))
        return KIND_TOKENS;
    return is_one_of(suffix, length, WORDS("txt", "text", "raw", "tokens")) ? KIND_PROSE
                                                                            : KIND_OTHER;
}

static Kind kind_of(const char *path) {
    Path name = path_name(path);
    return cut_suffix(&name);
}

bool split_may_be_data(const char *path) {
    return kind_of(path) != KIND_OTHER;
}

bool split_may_be_rows(const char *path) {
    return kind_of(path) == KIND_ROWS;
}

/* Of the first part of `path`. */
static Entry read_entry(const char *path) {
    size_t length = strcspn(path, "/");
    Path name = path_format("%.*s", (int)length, path);
    Entry entry = {path[length] ? KIND_FOLDER : cut_suffix(&name), SPLIT_UNNAMED, false, false};
    if (entry.kind != KIND_OTHER)
        entry.split = read_words(name.text, &entry.alone);
    entry.certain = entry.alone || entry.kind == KIND_ROWS || entry.kind == KIND_TOKENS;
    return entry;
}

static bool is_description(const char *path) {
    Path name = path_name(path);
    if (is_one_of(name.text, strlen(name.text), WORDS("config.json", "dummy_data.zip")))
        return true;
    size_t length = strcspn(name.text, ".");
    const char *suffix = name.text + length;
    bool capitals = strspn(name.text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") == length;
    return is_one_of(suffix, strlen(suffix), WORDS("", ".md", ".txt", ".rst", ".cff")) &&
           (is_one_of(name.text, length, WORDS("readme")) ||
            (capitals &&
             is_one_of(name.text, length,
                       WORDS("license", "licence", "copying", "notice", "citation", "changelog"))));
}

/* Without its neighbours, wiki.test.raw is taken at its word, and driving-test.txt is not. A folder
 * such as training_data/ may hold all of a data set. */
DataSplit split_of_path(const char *path) {
    if (is_description(path) || fnmatch("cache-*.arrow", path_name(path).text, 0) == 0)
        return SPLIT_NOT_DATA;
    for (DataSplit outer = SPLIT_UNNAMED;; path += strcspn(path, "/") + 1) {
        Entry entry = read_entry(path);
        bool last = entry.kind != KIND_FOLDER;
        bool counts =
            outer == SPLIT_TRAIN
                ? entry.alone
                : entry.certain || (last && !strpbrk(path, entry.split == SPLIT_TEST ? " -" : " "));
        if (counts && entry.split != SPLIT_UNNAMED)
            outer = entry.split;
        if (last || split_is_held_out(outer))
            return outer;
    }
}

SplitFiles split_entry(const SplitFiles *files, int first) {
    const char *path = files->paths[first];
    size_t end = files->start + strcspn(path + files->start, "/");
    int count = 1;
    while (path[end] && first + count < files->count &&
           strncmp(files->paths[first + count], path, end + 1) == 0)
        count++;
    return (SplitFiles){files->paths + first, files->splits + first, count, end + 1};
}

static bool is_undecided(const SplitFiles *files) {
    for (int i = 0; i < files->count; i++)
        if (files->splits[i] == SPLIT_UNNAMED)
            return true;
    return false;
}

/* A folder such as training_data/ may hold all of a data set, and its own names then decide. */
static bool holds_splits(const SplitFiles *folder) {
    bool has_training = false, has_held_out = false;
    for (int i = 0; i < folder->count; i++) {
        DataSplit split = split_of_path(folder->paths[i] + folder->start);
        has_training |= split == SPLIT_TRAIN;
        has_held_out |= split_is_held_out(split);
    }
    return has_training && has_held_out;
}

/* Among many texts or folders, a few may have such a word by chance. So a name that is not certain
 * counts, and takes the unnamed out of training, only where half of the entries have one. */
void splits_by_entries(const SplitFiles *files) {
    int entries = 0, named = 0;
    bool has_training[KIND_OTHER + 1] = {false};
    for (int i = 0; i < files->count;) {
        SplitFiles inner = split_entry(files, i);
        Entry entry = read_entry(files->paths[i] + files->start);
        i += inner.count;
        if (!is_undecided(&inner))
            continue;
        entries++;
        named += entry.split != SPLIT_UNNAMED;
        has_training[entry.kind] |= entry.split == SPLIT_TRAIN;
    }
    bool by_design = 2 * named >= entries;
    bool training_alone = has_training[KIND_ROWS] ||
                          (by_design && (has_training[KIND_PROSE] || has_training[KIND_FOLDER]));
    for (int i = 0; i < files->count;) {
        SplitFiles inner = split_entry(files, i);
        Entry entry = read_entry(files->paths[i] + files->start);
        i += inner.count;
        DataSplit split = entry.certain || by_design ? entry.split : SPLIT_UNNAMED;
        if (entry.kind == KIND_FOLDER && split == SPLIT_TRAIN && holds_splits(&inner))
            continue;
        for (int j = 0; j < inner.count; j++)
            if (inner.splits[j] == SPLIT_UNNAMED)
                inner.splits[j] = split == SPLIT_UNNAMED && training_alone ? SPLIT_OTHER : split;
    }
}

void splits_by_descriptions(const SplitFiles *files) {
    bool has_rows = false, has_markdown = false;
    for (int i = 0; i < files->count; i++) {
        has_rows |= split_may_be_rows(files->paths[i]);
        has_markdown |= path_has_suffix(files->paths[i], ".md") && !is_description(files->paths[i]);
    }
    for (int i = 0; i < files->count && (has_rows || !has_markdown); i++)
        if (is_description(files->paths[i]))
            files->splits[i] = SPLIT_NOT_DATA;
}
