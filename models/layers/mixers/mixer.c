#include "models/layers/mixers/mixer.h"

#include <stdlib.h>

const Linear *mixer_input(const Mixer *mixer) {
    switch (mixer->kind) {
    case MIXER_ATTENTION: return &mixer->attention.qkv;
    }
    abort();
}

const Linear *mixer_output(const Mixer *mixer) {
    switch (mixer->kind) {
    case MIXER_ATTENTION: return &mixer->attention.output;
    }
    abort();
}

bool mixer_attention_shape(const Mixer *mixer, const PassSize *size, AttentionShape *shape) {
    switch (mixer->kind) {
    case MIXER_ATTENTION:
        *shape = attention_shape(&mixer->attention, size->dtype, size->rows, size->seq_len,
                                 size->positions);
        return true;
    }
    abort();
}

void mixer_need_bytes(const Mixer *mixer, const PassSize *size, int64_t bytes[SAVED_COUNT]) {
    AttentionShape shape;
    mixer_attention_shape(mixer, size, &shape);
    switch (mixer->kind) {
    case MIXER_ATTENTION: attention_need_bytes(&mixer->attention, &shape, bytes); break;
    }
}

void mixer_need_scratch(const Mixer *mixer, const Params *params, LinearNeeds *needs) {
    linear_need(mixer_input(mixer), params, needs);
    linear_need(mixer_output(mixer), params, needs);
}

int64_t mixer_cache_bytes(const Mixer *mixer, DType dtype, int64_t positions) {
    switch (mixer->kind) {
    case MIXER_ATTENTION: return attention_cache_bytes(&mixer->attention, dtype, positions);
    }
    abort();
}

const void *mixer_forward(const Mixer *mixer, const Params *params, const Pass *pass,
                          const void *normed, const BlockBuffers *saved) {
    switch (mixer->kind) {
    case MIXER_ATTENTION: return attention_forward(&mixer->attention, params, pass, normed, saved);
    }
    abort();
}

const void *mixer_backward(const Mixer *mixer, const Params *params, const Pass *pass,
                           const void *d_attended, const BlockBuffers *saved) {
    switch (mixer->kind) {
    case MIXER_ATTENTION:
        return attention_backward(&mixer->attention, params, pass, d_attended, saved);
    }
    abort();
}
