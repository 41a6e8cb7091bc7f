/* A data set's card: the README.md from the hub, whose YAML header may list its subsets (`configs`)
 * and the files of each split. */
#pragma once

#include "data/selection/splits.h"

/* Does nothing if `card` is missing, or has no header. */
Status hf_card_splits(const char *card, const SplitFiles *files);

/* What a split of this name is. Beside one named just "train", no other is trained on. */
DataSplit hf_card_split(const char *name, bool has_train);
