#include "models/units/decoder.h"

#include <stdlib.h>

#include "base/memory.h"
#include "models/config/family.h"
#include "models/config/wrapper.h"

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
        decoder->blocks[layer] = block_declare(&at, layer, &spec);
    }
    at.unit = head_unit(table);
    decoder->head = head_declare(&at, &decoder->embedding);
    table->head = decoder->head.logits.parts[0].weight;
}

void decoder_free(Decoder *decoder) {
    free(decoder->blocks);
    *decoder = (Decoder){0};
}

void model_tensors(const ModelConfig *config, TensorTable *table) {
    Mesh one_rank = mesh_at(ONE_RANK, 0);
    Decoder decoder;
    decoder_declare(&decoder, config, &one_rank, table);
    decoder_free(&decoder);
}
