#include "checkpoint/sharded/manifest.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"

#define CHECKSUM_LABEL "\n  \"checksum\": \""
#define MAX_MANIFEST_BYTES (64 * MIB)
enum { CHECKSUM_DIGITS = 16, MAX_FRAMES = 1 << 24 };

/* The checksum is of the file's own bytes with its digits as zeros, so it covers every one of them.
 * Zeroes the digits, and returns where they are, or NULL. */
static char *seal(char *text, int64_t bytes, char digits[CHECKSUM_DIGITS + 1]) {
    char *place = strstr(text, CHECKSUM_LABEL);
    if (!place || strlen(place += strlen(CHECKSUM_LABEL)) < CHECKSUM_DIGITS)
        return NULL;
    memset(place, '0', CHECKSUM_DIGITS);
    snprintf(digits, CHECKSUM_DIGITS + 1, "%016" PRIx64,
             (uint64_t)XXH3_64bits(text, (size_t)bytes));
    return place;
}

SlotNames manifest_slots(const json_t *entry) {
    const json_t *list = json_object_get(entry, SLOTS_KEY);
    if (!list)
        return (SlotNames){{USUAL_SLOTS}, COUNT_OF(((const char *[]){USUAL_SLOTS}))};
    SlotNames slots = {0};
    for (size_t i = 0; i < json_array_size(list); i++)
        if (i == MAX_STATE_SLOTS ||
            !(slots.names[slots.count++] = json_string_value(json_array_get(list, i))))
            return (SlotNames){0};
    return slots;
}

/* NULL for the usual ones. */
static json_t *list_slots(const State *state) {
    if (state->settings.storage != STORAGE_OWN)
        return json_array();
    SlotNames usual = manifest_slots(NULL);
    bool is_usual = state_saved_slots(state) == usual.count;
    for (int i = 0; i < usual.count && is_usual; i++)
        is_usual = strcmp(state->slots[i].name, usual.names[i]) == 0;
    json_t *list = is_usual ? NULL : json_array();
    for (int i = 0; list && i < state_saved_slots(state); i++)
        json_array_append_new(list, json_string(state->slots[i].name));
    return list;
}

static const char *const storage_names[] = {STORAGE_NAMES};

Storage manifest_storage(const json_t *entry) {
    const char *name = json_string_value(json_object_get(entry, STORAGE_KEY));
    for (Storage storage = 0; name && storage < COUNT_OF(storage_names); storage++)
        if (strcmp(name, storage_names[storage]) == 0)
            return storage;
    return STORAGE_OWN;
}

static json_t *list_tensors(const ParamGroup *groups) {
    const TensorTable *table = groups->layout.table;
    json_t *list = json_array();
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        json_t *shape = json_pack(tensor->is_matrix ? "[I, I]" : "[I]", (json_int_t)tensor->rows,
                                  (json_int_t)tensor->columns);
        const State *state = &groups[tensor->group].state;
        Storage storage = state->settings.storage;
        json_array_append_new(list,
                              json_pack("{s:s, s:o, s:o*, s:s*}", "name", tensor->name, "shape",
                                        shape, SLOTS_KEY, list_slots(state), STORAGE_KEY,
                                        storage == STORAGE_OWN ? NULL : storage_names[storage]));
    }
    return list;
}

static int version_needed(const json_t *manifest) {
    if (json_object_get(manifest, COMPRESSION_KEY))
        return 3;
    const json_t *tensors = json_object_get(manifest, "tensors");
    for (size_t i = 0; i < json_array_size(tensors); i++)
        if (json_object_get(json_array_get(tensors, i), SLOTS_KEY))
            return 2;
    return json_object_get(manifest, ADAPTER_KEY) ? 2 : 1;
}

static json_t *list_shards(const ShardSummary *shards, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(
            list, json_pack("{s:o, s:I, s:I, s:o}", "name", json_sprintf(SHARD_NAME, i), "bytes",
                            (json_int_t)shards[i].bytes, "frames", (json_int_t)shards[i].frames,
                            "footer_checksum", json_hex(shards[i].footer_checksum)));
    return list;
}

/* It has a checksum to fill in. Releases the manifest. */
static char *sealed_text(json_t *manifest) {
    char *text = json_print(manifest), digits[CHECKSUM_DIGITS + 1];
    json_decref(manifest);
    char *place = seal(text, (int64_t)strlen(text), digits);
    assert(place);
    memcpy(place, digits, CHECKSUM_DIGITS); // NOLINT(bugprone-not-null-terminated-result)
    return text;
}

Status manifest_write(const char *folder, const json_t *description, const ParamGroup *groups,
                      const ShardSummary *shards, int shard_count) {
    json_t *manifest = json_pack("{s:s, s:i, s:o}", "format", CHECKPOINT_FORMAT, "version",
                                 CHECKPOINT_VERSION, "checksum", json_hex(0));
    json_object_update_new(manifest, json_deep_copy(description));
    json_object_set_new(manifest, "tensors", list_tensors(groups));
    json_object_set_new(manifest, "version", json_integer(version_needed(manifest)));
    json_object_set_new(manifest, "files", list_shards(shards, shard_count));
    char *text = sealed_text(manifest);
    Status status = file_save(path_join(folder, MANIFEST_NAME).text, text, (int64_t)strlen(text));
    free(text);
    return status;
}

static Status check(const json_t *manifest, char *text, int64_t bytes, bool *too_new) {
    const char *format = "", *stored = "";
    int64_t version;
    char digits[CHECKSUM_DIGITS + 1];
    TRY(json_optional_string(manifest, "format", &format));
    TRY(json_optional_string(manifest, "checksum", &stored));
    if (strcmp(format, CHECKPOINT_FORMAT) != 0)
        return fail(ERROR_INPUT, "it is not a Tessera checkpoint's manifest");
    TRY(json_need_integer(manifest, "version", 1, INT32_MAX, &version));
    bool intact = seal(text, bytes, digits) && strcmp(digits, stored) == 0;
    *too_new = intact && version > CHECKPOINT_VERSION;
    if (version > CHECKPOINT_VERSION)
        return fail(ERROR_INPUT, "it has format version %lld, and this Tessera reads up to %d; %s",
                    (long long)version, CHECKPOINT_VERSION,
                    intact ? "upgrade" : "it also fails its checksum");
    return intact ? OK : fail(ERROR_INPUT, "it is damaged or was edited: it fails its checksum");
}

static Status read_once(const char *folder, json_t **manifest, bool *too_new) {
    Path path = path_join(folder, MANIFEST_NAME);
    char *text;
    int64_t bytes;
    json_t *parsed = NULL;
    *too_new = false;
    TRY(file_load(path.text, MAX_MANIFEST_BYTES, &text, &bytes));
    const char *outer = memory_note_reading(path.text);
    Status status = json_parse(text, bytes, &parsed);
    memory_note_reading(outer);
    if (status == OK)
        status = check(parsed, text, bytes, too_new);
    free(text);
    if (status == OK) {
        *manifest = parsed;
        return OK;
    }
    json_decref(parsed);
    error_context(status, "%s", path.text);
    return status;
}

Status manifest_read(const char *folder, json_t **manifest, bool *too_new) {
    Status status;
    int tries = 0;
    do
        status = read_once(folder, manifest, too_new);
    while (remote_read_again(folder, status, &tries));
    return status;
}

Status manifest_amend(const char *folder, json_t *changes) {
    json_t *manifest, *value;
    const char *key;
    Status status = manifest_read(folder, &manifest, &(bool){false});
    if (status == OK) {
        json_object_foreach(changes, key, value) {
            if (json_is_null(value))
                json_object_del(manifest, key);
            else
                json_object_set(manifest, key, value);
        }
        char *text = sealed_text(manifest);
        status = file_replace(path_join(folder, MANIFEST_NAME).text, text);
        free(text);
    }
    json_decref(changes);
    return status;
}

Status manifest_shard(const json_t *manifest, int index, ShardSummary *summary) {
    const json_t *entry = json_array_get(json_object_get(manifest, "files"), (size_t)index);
    TRY(json_need_integer(entry, "bytes", 0, INT64_MAX, &summary->bytes));
    TRY(json_need_integer(entry, "frames", 0, MAX_FRAMES, &summary->frames));
    return json_need_hex(entry, "footer_checksum", &summary->footer_checksum);
}
