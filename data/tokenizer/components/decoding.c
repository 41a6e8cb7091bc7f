#include "data/tokenizer/components/decoding.h"

#include "base/numbers.h"
#include "data/tokenizer/components/component.h"

typedef enum { AT_START, REPLACED, FELL_BACK, FUSED, STRIPPED } Place;

typedef struct {
    Decoding *decoding;
    Place place;
} Reader;

/* Moves on to `next` from any place up to `latest`. */
static Status advance(Reader *reader, Place latest, Place next) {
    if (reader->place > latest)
        return fail(ERROR_INPUT,
                    "it is not supported at this place; the order is WordPiece or ByteLevel, or "
                    "Replace or Metaspace, ByteFallback, Fuse, and then Strip");
    reader->place = next;
    return OK;
}

static Status read_byte_level(const json_t *json, void *target) {
    (void)json;
    Reader *reader = target;
    reader->decoding->byte_level = true;
    return advance(reader, AT_START, FUSED);
}

static Status read_replace(const json_t *json, void *target) {
    Reader *reader = target;
    TRY(component_replace(json, &reader->decoding->from, &reader->decoding->to));
    return advance(reader, AT_START, REPLACED);
}

static Status read_metaspace(const json_t *json, void *target) {
    Reader *reader = target;
    Metaspace metaspace;
    TRY(component_metaspace(json, &metaspace));
    reader->decoding->from = metaspace.replacement;
    reader->decoding->to = character_of(' ');
    reader->decoding->drops_in_first = metaspace.prepends;
    return advance(reader, AT_START, REPLACED);
}

static Status read_byte_fallback(const json_t *json, void *target) {
    (void)json;
    Reader *reader = target;
    reader->decoding->byte_fallback = true;
    return advance(reader, REPLACED, FELL_BACK);
}

static Status read_fuse(const json_t *json, void *reader) {
    (void)json;
    return advance(reader, FUSED, FUSED);
}

static Status read_strip(const json_t *json, void *target) {
    Reader *reader = target;
    if (reader->place < FUSED)
        return fail(ERROR_INPUT, "it is supported only after Fuse");
    TRY(component_character(json, "content", &reader->decoding->strip));
    TRY(json_need_integer(json, "start", 0, INT32_MAX, &reader->decoding->strip_count));
    TRY(json_need_integer(json, "stop", 0, 0, &(int64_t){0}));
    return advance(reader, FUSED, STRIPPED);
}

static Status read_wordpiece(const json_t *json, void *target) {
    Reader *reader = target;
    Decoding *decoding = reader->decoding;
    const char *prefix;
    TRY(component_string(json, "prefix", &prefix));
    if (!*prefix || strlen(prefix) >= sizeof decoding->joining)
        return fail(ERROR_INPUT, "prefix must have 1 to %zu bytes", sizeof decoding->joining - 1);
    memcpy(decoding->joining, prefix, strlen(prefix));
    decoding->cleans_up = true;
    TRY(json_optional_boolean(json, "cleanup", &decoding->cleans_up));
    return advance(reader, AT_START, STRIPPED);
}

Status decoding_read(const json_t *root, Decoding *decoding) {
    static const ComponentType types[] = {
        {"ByteFallback", "", read_byte_fallback},
        {"ByteLevel", BYTE_LEVEL_KEYS, read_byte_level},
        {"Fuse", "", read_fuse},
        {"Metaspace", METASPACE_KEYS, read_metaspace},
        {"Replace", REPLACE_KEYS, read_replace},
        {"Strip", "content start stop", read_strip},
        {"WordPiece", "prefix cleanup", read_wordpiece},
    };
    decoding->joins_with_spaces = !json_present(root, "decoder");
    return component_read(root, &(ComponentKind){"decoder", "decoders", types, COUNT_OF(types)},
                          &(Reader){decoding, AT_START});
}
