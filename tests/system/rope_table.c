/* rope_table CONFIG POSITION: prints the model's cosines and sines at that position, which is too
 * far along for a test to train at. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/operations/operations.h"
#include "models/config/config_json.h"
#include "models/layers/mixers/rope_table.h"

int main(int count, char **arguments) {
    json_t *json = NULL;
    ModelConfig config;
    if (count != 3 || json_read(arguments[1], &json) != OK ||
        model_config_from_json(json, &config) != OK)
        return 2;
    json_decref(json);
    float row[ATTENTION_MAX_HEAD_SIZE];
    rope_table_fill(&config.rope, config.rotary_size, strtoll(arguments[2], NULL, 10), 1, row);
    for (int64_t i = 0; i < config.rotary_size; i++)
        printf("%.9g\n", row[i]);
    return 0;
}
