#include "models/config/encoder_config.h"

#include <string.h>

#include "models/config/family.h"

static Status read_architectures(const json_t *json, ModelConfig *config) {
    const char *wanted = config->family->names->encoder.with_next_sentence;
    const json_t *listed = json_present(json, ARCHITECTURES_KEY);
    bool valid = !listed || json_is_array(listed);
    config->encoder.next_sentence = wanted && !listed;
    for (size_t i = 0; valid && i < json_array_size(listed); i++) {
        const char *name = json_string_value(json_array_get(listed, i));
        valid = name != NULL;
        config->encoder.next_sentence |= valid && wanted && strcmp(name, wanted) == 0;
    }
    return valid ? OK
                 : fail(ERROR_INPUT, ARCHITECTURES_KEY " must be a list of names, such as [\"%s\"]",
                        wanted ? wanted : config->family->architecture);
}

static Status check_positions(const ModelConfig *config) {
    if (!config->encoder.counts_from_padding)
        return OK;
    if (config->padding_id == NO_PADDING_ID || config->padding_id >= config->vocabulary)
        return fail(ERROR_INPUT,
                    "pad_token_id must be a token, because %s counts positions from it",
                    config->family->name);
    if (model_max_length(config) < 1)
        return fail(ERROR_INPUT,
                    "max_position_embeddings %lld leaves no position after pad_token_id %lld",
                    (long long)config->max_positions, (long long)config->padding_id);
    return OK;
}

Status encoder_config_read(const json_t *json, ModelConfig *config) {
    if (!model_is_encoder(config))
        return OK;
    TRY(read_architectures(json, config));
    return check_positions(config);
}

const char *model_architecture(const ModelConfig *config) {
    return config->encoder.next_sentence ? config->family->names->encoder.with_next_sentence
                                         : config->family->architecture;
}

void encoder_config_follow_weights(const Family *family, bool has_next_sentence, json_t *json) {
    if (has_next_sentence || !json_present(json, ARCHITECTURES_KEY))
        json_object_set_new(json, ARCHITECTURES_KEY,
                            json_pack("[s]", has_next_sentence
                                                 ? family->names->encoder.with_next_sentence
                                                 : family->architecture));
}
