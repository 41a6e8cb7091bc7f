/* Users' YAML through libyaml, which takes time by the square of the nesting and of the anchors,
 * and whose aliases make a small text stand for a vast or endless tree. All of these are bounded.
 */
#pragma once

#include <stdint.h>
#include <yaml.h>

#include "base/error.h"

/* Of a scalar that holds any bytes, in base64. */
#define BINARY_TAG "tag:yaml.org,2002:binary"

typedef struct {
    const char *text;
    int64_t bytes;
    int64_t first_line; /* of the file that it is part of */
    const char *has;    /* begins the refusal of its size: "it has" */
} YamlText;

/* Loads its one document; a later one must be empty, or it would be ignored. On success the caller
 * deletes the document. */
Status yaml_file_parse(const YamlText *yaml, yaml_document_t *document);

/* NULL for a node that is NULL, a list or a mapping. */
const char *yaml_file_scalar(const yaml_node_t *node);
bool yaml_file_is_null(const yaml_node_t *node);
