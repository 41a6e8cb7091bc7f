/* The options and arguments that are paths. What a shell or another trainer would have understood
 * must not become a folder of that name. */
#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/output/place.h"
#include "bucket/listing.h"
#include "bucket/url.h"
#include "checkpoint/hf/export_writer.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/cli/options/options.h"
#include "engine/run/data/evaluation_sets.h"

/* s3://bucket, the s3:/bucket that Python's pathlib makes of it, rclone's s3:bucket, scp's
 * user@host:folder, and C:/folder. */
static Status refuse_url(const char *path) {
    size_t length = strcspn(path, "/"), colon = strcspn(path, ":");
    bool is_remote =
        colon < length && ((path[length - 1] == ':' && path[length]) || memchr(path, '@', colon) ||
                           strncmp(path, "s3:", 3) == 0 || strncmp(path, "gs:", 3) == 0);
    bool is_folder = is_remote && path_exists(path_format("%.*s", (int)length, path).text);
    if (!is_remote || (is_folder && !strstr(path, "://")))
        return OK;
    return fail(
        ERROR_INPUT,
        "%s is a URL or a remote path, which is not supported here; mount or copy it, and "
        "give a local path (checkpoints, models and exports may be at s3://BUCKET/PREFIX)%s",
        path, is_folder ? ". For the local folder of that name, begin it with ./" : "");
}

static Status refuse_variable(const char *path) {
    for (const char *at = path; (at = strchr(at, '$')); at++)
        if ((at[1] == '{' ||
             ((at == path || at[-1] == '/') && (isalpha((unsigned char)at[1]) || at[1] == '_'))) &&
            (path_is_url(path) ||
             !path_exists(path_format("%.*s", (int)(at + strcspn(at, "/") - path), path).text)))
            return fail(ERROR_INPUT,
                        "%s has a variable, which only a shell expands; write the path out, or "
                        "give it as a flag without quotes",
                        path);
    return OK;
}

/* A run that is already in a folder named ~ stays there. */
static Status expand_home(const char *path, Path *expanded) {
    *expanded = path_format("%s", path);
    if (*path != '~')
        return OK;
    int length = (int)strcspn(path, "/");
    const struct passwd *user =
        length > 1 ? getpwnam(path_format("%.*s", length - 1, path + 1).text) : NULL;
    const char *home = user ? user->pw_dir : length == 1 ? getenv("HOME") : NULL;
    if (!home || !*home)
        return path_exists(path_format("%.*s", length, path).text) || (length > 1 && !path[length])
                   ? OK
                   : fail(ERROR_INPUT, "the home folder in %s is not known", path);
    Path there = path_format("%s%s", home, path + length);
    if (path_exists(path) && !path_exists(there.text))
        log_warning("%s is taken to be ./%s, which exists, rather than %s", path, path, there.text);
    else
        *expanded = there;
    return OK;
}

static Status settle_path(char **text, bool may_be_named, bool may_be_bucket) {
    const char *path = may_be_named ? evaluation_set_path(*text) : *text;
    Path expanded;
    TRY(may_be_bucket && path_is_url(path) ? bucket_url_check(path) : refuse_url(path));
    TRY(refuse_variable(path));
    TRY(expand_home(path, &expanded));
    if (*path == '~') {
        char *whole = memory_format("%.*s%s", (int)(path - *text), *text, expanded.text);
        free(*text);
        *text = whole;
    }
    return OK;
}

static bool is_path(const Option *option) {
    static const char *const forms[] = {"PATH", "DIR", "FILE", "MODEL", "TOKENIZER"};
    for (int i = 0; i < COUNT_OF(forms); i++)
        if (strstr(option->form, forms[i]))
            return true;
    return false;
}

static bool takes_bucket(CommandBit command, const Option *option) {
    static const char *const names[] = {"model",  "adapter",        "teacher", "reference",
                                        "resume", "checkpoint-dir", "export"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (strcmp(option->name, names[i]) == 0)
            return true;
    return command == COMMAND_EXPORT && strcmp(option->name, "out") == 0;
}

static Status settle_option(const Option *option, bool may_be_bucket, Options *options) {
    void *field = (char *)options + option->offset;
    Names texts = option->type == TYPE_TEXTS ? *(Names *)field : (Names){field, 1};
    for (int i = 0; is_path(option) && i < texts.count && texts.items[i]; i++)
        TRY(error_context(
            settle_path(&texts.items[i], strstr(option->form, "NAME="), may_be_bucket), "--%s",
            option->name));
    return OK;
}

Status option_settle_paths(const Option *option, Options *options) {
    return settle_option(option, false, options);
}

/* A folder that is there already, or is written with a slash after it, is meant as one. A file that
 * is there is refused by the command. */
static Status refuse_format(const char *flag, const char *path, bool may_be_archive,
                            const char *written) {
    static const char *const suffixes[] = {
        ".gguf", ".ggml",   ".llamafile", ".onnx",    ".safetensors", ".pt",      ".pth",
        ".bin",  ".ckpt",   ".pkl",       ".h5",      ".hdf5",        ".keras",   ".msgpack",
        ".nemo", ".tflite", ".engine",    ".mlmodel", ".mlpackage",   ".npy",     ".npz",
        ".json", ".jsonl",  ".csv",       ".parquet", ".arrow",       ".tar",     ".zip",
        ".gz",   ".tgz",    ".zst",       ".tzst",    ".xz",          ".txz",     ".bz2",
        ".tbz2", ".lz4",    ".7z",        ".rar",     ".zstd",        ".tfrecord"};
    if (!path || (!path_is_url(path) && path_exists(path)) ||
        (may_be_archive && *export_writer_suffix(path)))
        return OK;
    for (int i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(path, suffixes[i]))
            return fail(ERROR_INPUT,
                        "--%s %s: the format %s is not supported; %s. For a folder of that name, "
                        "end it with a slash",
                        flag, path, suffixes[i], written);
    return OK;
}

static void resolve_output(char **path) {
    if (!*path)
        return;
    char *resolved = memory_format("%s", place_resolve(*path).text);
    free(*path);
    *path = resolved;
}

Status options_settle_paths(CommandBit command, Options *options) {
    static const char model[] =
        "an export is a Hugging Face folder of safetensors, or an archive of one (.tar, .tar.gz, "
        ".tgz, .tar.zst, .tar.xz or .zip), which other programs' converters read";
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (option->offset != offsetof(Options, config))
            TRY(settle_option(option, takes_bucket(command, option), options));
    for (int i = 0; i < options->arguments.count; i++)
        TRY(settle_path(&options->arguments.items[i], false, command != COMMAND_PREPARE));
    resolve_output(command == COMMAND_EXPORT || command == COMMAND_PREPARE ? &options->out
                                                                           : &options->export_to);
    TRY(refuse_format("export", options->export_to, true, model));
    TRY(refuse_format("checkpoint-dir", options->checkpoint_dir, false, "checkpoints are folders"));
    return refuse_format("out", options->out, command == COMMAND_EXPORT,
                         command == COMMAND_EXPORT ? model
                         : command == COMMAND_PREPARE
                             ? "prepare writes a folder of HDF5 shards"
                             : "a run is a folder, and --export writes its model");
}

bool options_save_to_bucket(const Options *options) {
    return options->checkpoint_dir ? path_is_url(options->checkpoint_dir)
                                   : options->out && path_is_url(catalog_inside(options->out).text);
}

Status options_check_buckets(CommandBit command, const Options *options) {
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        const char *const *path = (const void *)((const char *)options + option->offset);
        bool is_unused = command == COMMAND_PLAN && option->offset != offsetof(Options, model) &&
                         option->offset != offsetof(Options, adapter);
        if (takes_bucket(command, option) && !is_unused && *path && path_is_url(*path))
            TRY(error_context(bucket_check(*path), "--%s", option->name));
    }
    for (int i = 0; i < options->arguments.count; i++)
        if (path_is_url(options->arguments.items[i]))
            TRY(bucket_check(options->arguments.items[i]));
    return OK;
}
