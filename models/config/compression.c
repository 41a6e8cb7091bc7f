#include "models/config/compression.h"

static void add_part(Path *text, Path part) {
    *text = path_format("%s%s%s", text->text, text->text[0] ? "; " : "", part.text);
}

Path compression_text(const Compression *compression) {
    Path text = {""};
    if (compression->weight_bits && compression->group)
        add_part(&text, path_format("%d-bit weights in groups of %lld", compression->weight_bits,
                                    (long long)compression->group));
    else if (compression->weight_bits)
        add_part(&text, path_format("%d-bit weights by row", compression->weight_bits));
    if (compression->two_of_four)
        add_part(&text, path_format("pruned to 2:4"));
    else if (compression->pruned_share > 0)
        add_part(&text, path_format("%g%% pruned", 100 * compression->pruned_share));
    if (compression->activation_bits)
        add_part(&text, path_format("%d-bit activations by token", compression->activation_bits));
    return text;
}
