/* The matrices that --lora-targets names.
 *
 * A name means what it does in PEFT's target_modules. Where that is nothing, or where the list has
 * a name that only a parameter has, it also means what it does in target_parameters. */
#pragma once

#include "base/error.h"
#include "models/config/lora_config.h"

#define ALL_LINEAR "all-linear"

/* Sets the targets of an adapter that has its rank and alpha. `plain` is the model without one, and
 * `whole` says of each of its tensors whether it trains whole, and so, as in PEFT, gets no LoRA. */
Status lora_targets_choose(const char *list, const TensorTable *plain, const bool *whole,
                           LoraConfig *lora);
