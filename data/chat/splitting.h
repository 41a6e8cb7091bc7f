/* A conversation as the fewest examples that train on each answer as the model would generate it.
 *
 * The rendering of the whole conversation takes every answer that it can (answer.h). Any other is
 * trained in the rendering that ends with it, which then takes the earlier answers that it can. */
#pragma once

#include "data/chat/answer.h"
#include "data/chat/chat_settings.h"
#include "data/chat/marked.h"

/* Adds them, in the order of the messages that they end with. */
Status splitting_run(Dialogue *dialogue, const TurnMarkers *markers, TrainOn train_on,
                     Examples *examples);
