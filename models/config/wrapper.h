/* A wrapper is a model type that puts a family's text model beside towers for images or sound. Its
 * config.json nests the family's under "text_config". Only the text model is trained, so a
 * ModelConfig knows nothing of it. models/families/wrappers.c has the table. */
#pragma once

#include "base/json.h"
#include "models/config/config.h"

#define TEXT_CONFIG_KEY "text_config"

typedef struct {
    const char *name, *family; /* its model_type, and the text model's */
    const char *ignored;       /* a key of the text model's that has no effect in it; or NULL */
    bool old_names; /* its published files have language_model.model., not model.language_model. */
} Wrapper;

/* It ends with a NULL name. */
extern const Wrapper wrappers[];

/* The one that a config.json's model_type names, and the one that takes a family; or NULL. */
const Wrapper *wrapper_of(const json_t *json);
const Wrapper *wrapper_around(const Family *family);

/* A copy of a config.json or, of a wrapper's, the text model's as it is within the wrapper. */
Status wrapper_text_config(const json_t *json, json_t **text);
/* The other way: a copy of a wrapper's config.json, with `text` for its text model. */
json_t *wrapper_with_text_config(const json_t *json, const json_t *text);
/* Refuses a text model that the wrapper of that config.json, if it is one, would compute otherwise.
 */
Status wrapper_check(const json_t *json, const ModelConfig *config);
