#include "engine/train/encoder_fields.h"

#include "base/sort.h"

enum { FIELD_POSITIONS, FIELD_ORDER, FIELD_PICK };

static void count_positions(const ModelConfig *config, const MicroBatch *batch, ContextRun own,
                            int32_t *positions) {
    const int32_t *starts = batch->documents.starts;
    int64_t next = 0;
    for (int64_t token = starts[own.first]; token < own.first + own.count; token++) {
        if (starts[token] == token)
            next = model_first_position(config);
        bool pads =
            config->encoder.counts_from_padding && batch->inputs[token] == config->padding_id;
        int64_t position = pads ? config->padding_id : next++;
        if (token >= own.first)
            positions[token - own.first] = (int32_t)position;
    }
}

void encoder_fields_make(const ModelConfig *config, const MicroBatch *batch, ContextRun own,
                         int32_t *fields) {
    int32_t *positions = fields + FIELD_POSITIONS * own.count,
            *pick = fields + FIELD_PICK * own.count;
    count_positions(config, batch, own, positions);
    sort_places(positions, (int32_t)own.count, fields + FIELD_ORDER * own.count, pick);
    token_pick_targets(batch->examples.labels + own.first, own.count, pick);
}

EncoderInputs encoder_fields_bind(const MicroBatch *batch, ContextRun own, const int32_t *fields) {
    return (EncoderInputs){.types = batch->examples.types + own.first,
                           .positions = fields + FIELD_POSITIONS * own.count,
                           .position_order = fields + FIELD_ORDER * own.count,
                           .labels = batch->examples.labels + own.first,
                           .label_pick = fields + FIELD_PICK * own.count};
}
