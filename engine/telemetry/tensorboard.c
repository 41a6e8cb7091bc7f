/* Events are protocol buffers of a dozen fields, framed as TensorFlow's records are. */
#include "engine/telemetry/tensorboard.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"

#define FILE_START "events.out.tfevents."

enum { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 };

/* Field numbers, by message. */
enum {
    EVENT_WALL_TIME = 1,
    EVENT_STEP = 2,
    EVENT_VERSION = 3,
    EVENT_SUMMARY = 5,
    EVENT_SESSION = 7
};
enum { SESSION_STATUS = 1, SUMMARY_VALUE = 1, METADATA_PLUGIN = 1, PLUGIN_NAME = 1 };
enum { VALUE_TAG = 1, VALUE_FLOAT = 2, VALUE_TENSOR = 8, VALUE_METADATA = 9 };
enum { TENSOR_TYPE = 1, TENSOR_SHAPE = 2, TENSOR_STRING = 8 };
enum { STATUS_START = 1, TYPE_STRING = 7 };

typedef struct {
    uint8_t *data;
    int64_t bytes;
} Message;

static void put(Message *message, const void *data, int64_t bytes) {
    if (bytes == 0)
        return;
    message->data = memory_resize(message->data, message->bytes + bytes, 1);
    memcpy(message->data + message->bytes, data, (size_t)bytes);
    message->bytes += bytes;
}

static void put_varint(Message *message, uint64_t value) {
    uint8_t groups[10];
    int count = 0;
    for (; value >= 0x80; value >>= 7)
        groups[count++] = (uint8_t)(value | 0x80);
    groups[count++] = (uint8_t)value;
    put(message, groups, count);
}

static void put_key(Message *message, unsigned field, unsigned wire) {
    put_varint(message, field << 3 | wire);
}

static void put_whole(Message *message, unsigned field, int64_t value) {
    put_key(message, field, WIRE_VARINT);
    put_varint(message, (uint64_t)value);
}

static void put_bytes(Message *message, unsigned field, const void *data, int64_t bytes) {
    put_key(message, field, WIRE_BYTES);
    put_varint(message, (uint64_t)bytes);
    put(message, data, bytes);
}

static void put_text(Message *message, unsigned field, const char *text) {
    put_bytes(message, field, text, (int64_t)strlen(text));
}

/* Frees `inner`. */
static void put_message(Message *message, unsigned field, Message inner) {
    put_bytes(message, field, inner.data, inner.bytes);
    free(inner.data);
}

/* CRC-32C, rotated and offset. A step has about a kilobyte, so a bit at a time will do. */
static uint32_t masked_checksum(const void *data, int64_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (int64_t i = 0; i < bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

static void put_checked(Message *record, const void *data, int64_t bytes) {
    uint32_t checksum = masked_checksum(data, bytes);
    put(record, data, bytes);
    put(record, &checksum, sizeof checksum);
}

/* Frees `content`. */
static void add_event(Journal *events, int64_t at, unsigned field, Message content) {
    Message event = {0}, record = {0};
    double now = clock_wall();
    put_key(&event, EVENT_WALL_TIME, WIRE_FIXED64);
    put(&event, &now, sizeof now);
    put_whole(&event, EVENT_STEP, at);
    put_message(&event, field, content);
    put_checked(&record, &event.bytes, sizeof event.bytes);
    put_checked(&record, event.data, event.bytes);
    journal_add(events, record.data, record.bytes);
    free(event.data);
    free(record.data);
}

/* TensorBoard reads files in name order. The time in a name is moved past those already there, for
 * launches within a second and hosts whose clocks differ. */
static Status choose_path(const char *folder, Path *path) {
    Names names = {0};
    int64_t time = (int64_t)clock_wall();
    TRY(folder_list(folder, &names));
    for (int i = 0; i < names.count; i++)
        if (strncmp(names.items[i], FILE_START, strlen(FILE_START)) == 0)
            time = max64(time, 1 + min64(strtoll(names.items[i] + strlen(FILE_START), NULL, 10),
                                         INT64_MAX - 1));
    names_free(&names);
    *path = path_format("%s/" FILE_START "%010lld.tessera", folder, (long long)time);
    return OK;
}

Status tensorboard_open(Journal *events, const char *folder, int64_t start) {
    static const char version[] = "brain.Event:2";
    Path path;
    TRY(folder_create(folder));
    TRY(choose_path(folder, &path));
    TRY(journal_open(events, path.text));
    Message text = {0}, session = {0};
    put(&text, version, sizeof version - 1);
    add_event(events, 0, EVENT_VERSION, text);
    put_whole(&session, SESSION_STATUS, STATUS_START);
    add_event(events, start, EVENT_SESSION, session);
    return OK;
}

void tensorboard_add_scalars(Journal *events, int64_t at, const Scalar *scalars, int count) {
    Message summary = {0};
    for (int i = 0; i < count; i++) {
        Message value = {0};
        put_text(&value, VALUE_TAG, scalars[i].tag);
        put_key(&value, VALUE_FLOAT, WIRE_FIXED32);
        put(&value, &scalars[i].value, sizeof(float));
        put_message(&summary, SUMMARY_VALUE, value);
    }
    add_event(events, at, EVENT_SUMMARY, summary);
}

void tensorboard_add_text(Journal *events, int64_t at, const char *tag, const char *markdown) {
    Message plugin = {0}, metadata = {0}, tensor = {0}, value = {0}, summary = {0};
    put_text(&plugin, PLUGIN_NAME, "text");
    put_message(&metadata, METADATA_PLUGIN, plugin);
    put_whole(&tensor, TENSOR_TYPE, TYPE_STRING);
    put_message(&tensor, TENSOR_SHAPE, (Message){0});
    put_text(&tensor, TENSOR_STRING, markdown);
    put_text(&value, VALUE_TAG, tag);
    put_message(&value, VALUE_TENSOR, tensor);
    put_message(&value, VALUE_METADATA, metadata);
    put_message(&summary, SUMMARY_VALUE, value);
    add_event(events, at, EVENT_SUMMARY, summary);
}
