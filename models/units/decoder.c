#include "models/units/decoder.h"

#include <stdlib.h>

#include "base/memory.h"
#include "models/config/family.h"
#include "models/config/wrapper.h"

/* Has a block's backward pass apply the last dropout of the one below it, or not. */
static void join_blocks(Block *block, bool are_joined) {
    block->below = are_joined ? block - 1 : NULL;
    block[-1].is_dropped_above = are_joined;
}

void decoder_declare(Decoder *decoder, const ModelConfig *config, const Mesh *mesh,
                     TensorTable *table) {
    const FamilyNames *names = config->family->names;
    int layers = (int)config->layers;
    *table = (TensorTable){.units = block_unit(layers) + 1,
                           .head_module = names->head,
                           .prefix = names->prefix,
                           .renamed = names->renamed,
                           .wrappable = wrapper_around(config->family) != NULL};
    Declaration at = {config, mesh, table, EMBEDDING_UNIT};
    *decoder = (Decoder){
        .embedding = embedding_declare(&at), .blocks = NEW(Block, layers), .layers = layers};
    for (int layer = 0; layer < layers; layer++) {
        LayerSpec spec = model_layer(config, layer);
        at.unit = block_unit(layer);
        Block *block = &decoder->blocks[layer];
        *block = block_declare(&at, layer, &spec);
        if (layer > 0)
            join_blocks(block, block->drops_in_norms && block[-1].drops_in_norms);
    }
    at.unit = head_unit(table);
    decoder->head = head_declare(&at, &decoder->embedding);
    table->head = decoder->head.logits.parts[0].weight;
    table->head_bias = decoder->head.bias;
}

void decoder_free(Decoder *decoder) {
    free(decoder->blocks);
    *decoder = (Decoder){0};
}

void decoder_cut(Decoder *decoder, const Stages *stages) {
    for (int stage = 1; stage < stages_count(stages); stage++) {
        int layer = stages_at(stages, stage).first - block_unit(0);
        *(layer < decoder->layers ? &decoder->blocks[layer].after_cut : &decoder->head.after_cut) =
            true;
        if (layer > 0 && layer < decoder->layers)
            join_blocks(&decoder->blocks[layer], false);
        decoder->embedding.tied = decoder->head.tied = false;
    }
}

KvLoan decoder_loan(const Decoder *decoder, int loan) {
    KvLoan found = {0};
    for (const Block *block = decoder->blocks; block < decoder->blocks + decoder->layers; block++) {
        const AttentionSpec *spec = &block->mixer.attention.spec;
        if (block->mixer.kind != MIXER_ATTENTION || spec->kv.loan != loan)
            continue;
        if (spec->kv.lends)
            found = (KvLoan){.lender = block->layer, .spec = spec};
        if (spec->kv.borrows_last)
            found.last_borrower = block->layer;
    }
    return found;
}

void model_tensors(const ModelConfig *config, TensorTable *table) {
    Mesh one_rank = mesh_at(ONE_RANK, 0);
    Decoder decoder;
    decoder_declare(&decoder, config, &one_rank, table);
    decoder_free(&decoder);
}
