/* What Hugging Face's datasets library records of a folder: the dataset_dict.json and state.json of
 * save_to_disk(), and the `configs` in the README.md of a data set from the hub. */
#pragma once

#include "data/selection/splits.h"

/* Decides the splits of those files that the folder's own records speak of. Refuses a data set of
 * several subsets, of which none is the default. */
Status hf_dataset_splits(const SplitFiles *files);
