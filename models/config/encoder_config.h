/* What an encoder's config.json says beyond its family's keys: which heads it has. */
#pragma once

#include "models/config/config.h"

#define ARCHITECTURES_KEY "architectures"

/* The model has the next-sentence head if an architecture that is listed has it, or if none is
 * listed. The padding id must have been read. For a decoder it does nothing. */
Status encoder_config_read(const json_t *json, ModelConfig *config);
/* transformers' class for a model of any family. */
const char *model_architecture(const ModelConfig *config);
/* Makes a config.json agree with weights that have the next-sentence head, or not. Published files
 * have it even where they name the class without. One that is asked for by name and is not there
 * stays, to be initialised. */
void encoder_config_follow_weights(const Family *family, bool has_next_sentence, json_t *json);
