/* Reading the components of a tokenizer.json: objects with a "type" and that type's settings. */
#pragma once

#include "base/buffers.h"
#include "base/json.h"
#include "base/unicode.h"

typedef struct {
    const char *type;
    const char *keys; /* all that it may have besides "type", with a space between */
    Status (*read)(const json_t *json, void *target); /* NULL if it changes nothing */
} ComponentType;

typedef struct {
    const char *key;      /* in tokenizer.json */
    const char *list_key; /* in a Sequence of them */
    const ComponentType *types;
    int type_count;
} ComponentKind;

/* Reads the root's component of this kind, if it has one, or each of a Sequence in order. */
Status component_read(const json_t *root, const ComponentKind *kind, void *target);

/* Refuses what is not an object, or has a key other than "type" and `keys`. */
Status component_check_keys(const json_t *json, const char *keys);

Status component_string(const json_t *json, const char *key, const char **value);
/* A string of exactly one character. */
Status component_character(const json_t *json, const char *key, Character *value);

/* The two that serve for decoding as well. */
Status component_replace(const json_t *json, Character *from, Character *to);

#define REPLACE_KEYS "pattern content"
#define BYTE_LEVEL_KEYS "add_prefix_space trim_offsets use_regex"
#define METASPACE_KEYS "replacement prepend_scheme add_prefix_space split str_rep"

typedef struct {
    Character replacement;
    bool prepends, first_only, splits;
} Metaspace;

Status component_metaspace(const json_t *json, Metaspace *metaspace);
