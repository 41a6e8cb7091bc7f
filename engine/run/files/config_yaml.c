#include "engine/run/files/config_yaml.h"

#include <assert.h>
#include <resolv.h>
#include <stdlib.h>
#include <yaml.h>

#include "base/buffers.h"
#include "base/unicode.h"
#include "base/yaml_file.h"

static int take_output(void *text, unsigned char *data, size_t bytes) {
    text_add(text, (const char *)data, (int64_t)bytes);
    return 1;
}

/* libyaml fails here only for want of memory. */
static void emit(yaml_emitter_t *emitter, yaml_event_t *event, int is_made) {
    if (!is_made || !yaml_emitter_emit(emitter, event))
        memory_exhausted();
}

#define EMIT(emitter, kind, ...)                                                                   \
    do {                                                                                           \
        yaml_event_t event;                                                                        \
        emit(emitter, &event, yaml_##kind##_event_initialize(&event, ##__VA_ARGS__));              \
    } while (0)

static void emit_scalar(yaml_emitter_t *emitter, const char *tag, const char *text,
                        yaml_scalar_style_t style) {
    EMIT(emitter, scalar, NULL, (const yaml_char_t *)tag, (const yaml_char_t *)text, -1, !tag, !tag,
         style);
}

/* Quoted, so that no reader takes it for a number, a truth or null. */
static void emit_text(yaml_emitter_t *emitter, const char *text) {
    size_t bytes = strlen(text), room = 2 * bytes + 4;
    if (utf8_is_valid(text, (int64_t)bytes)) {
        emit_scalar(emitter, NULL, text, YAML_DOUBLE_QUOTED_SCALAR_STYLE);
        return;
    }
    char *base64 = NEW(char, (int64_t)room);
    b64_ntop((const unsigned char *)text, bytes, base64, room);
    emit_scalar(emitter, BINARY_TAG, base64, YAML_DOUBLE_QUOTED_SCALAR_STYLE);
    free(base64);
}

/* JSON's scalars are YAML's too, except that YAML 1.1 reads 1e-08 as text and wants a point. */
static char *plain_text(const json_t *value) {
    if (!json_is_real(value))
        return json_dumps(value, JSON_ENCODE_ANY);
    Digits digits = digits_of(json_real_value(value));
    int mantissa = (int)strcspn(digits.text, "e");
    return memory_format("%.*s%s%s", mantissa, digits.text, strchr(digits.text, '.') ? "" : ".0",
                         digits.text + mantissa);
}

static void emit_value(yaml_emitter_t *emitter, const json_t *value) {
    assert(!json_is_object(value));
    if (json_is_array(value)) {
        EMIT(emitter, sequence_start, NULL, NULL, true, YAML_FLOW_SEQUENCE_STYLE);
        for (size_t i = 0; i < json_array_size(value); i++)
            emit_value(emitter, json_array_get(value, i));
        EMIT(emitter, sequence_end);
    } else if (json_is_string(value)) {
        emit_text(emitter, json_bytes_value(value));
    } else {
        char *text = plain_text(value);
        emit_scalar(emitter, NULL, text, YAML_PLAIN_SCALAR_STYLE);
        free(text);
    }
}

char *config_yaml_text(json_t *settings) {
    Text text = {0};
    yaml_emitter_t emitter;
    if (!yaml_emitter_initialize(&emitter))
        memory_exhausted();
    yaml_emitter_set_output(&emitter, take_output, &text);
    yaml_emitter_set_unicode(&emitter, true);
    yaml_emitter_set_width(&emitter, -1);
    EMIT(&emitter, stream_start, YAML_UTF8_ENCODING);
    EMIT(&emitter, document_start, NULL, NULL, NULL, true);
    EMIT(&emitter, mapping_start, NULL, NULL, true, YAML_BLOCK_MAPPING_STYLE);
    json_t *value;
    const char *name;
    json_object_foreach(settings, name, value) {
        emit_scalar(&emitter, NULL, name, YAML_PLAIN_SCALAR_STYLE);
        emit_value(&emitter, value);
    }
    EMIT(&emitter, mapping_end);
    EMIT(&emitter, document_end, true);
    EMIT(&emitter, stream_end);
    yaml_emitter_delete(&emitter);
    return text.data;
}
