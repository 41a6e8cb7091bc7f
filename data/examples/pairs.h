/* Pairs of preferences, from the shards that `prepare` makes of them.
 *
 * Each side keeps its first seq_len positions. A pair whose sides are then the same has no
 * gradient, so it is left out, and the log names its row.
 */
#pragma once

#include "data/examples/source.h"
#include "data/formats/dataset.h"

/* The data set is `paired`, and outlives the source. */
ExampleSource pairs_open(Dataset *dataset);
