/* S3's XML replies as JSON, through libxml2. */
#pragma once

#include "base/json.h"

/* {"Root": [{"Child": ["text", …], …}]}: each element is in an array with its namesakes. NULL for
 * what is not XML. */
json_t *xml_parse(const char *text, int64_t bytes);

/* The first child of that name; NULL if there is none. */
const json_t *xml_child(const json_t *element, const char *name);
/* Its text; "" if there is none. */
const char *xml_text(const json_t *element, const char *name);
