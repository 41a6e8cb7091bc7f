/* One evaluation, by all ranks together: a forward-only step whose global batch is the samples, so
 * that each counts once on any mesh. */
#pragma once

#include "data/sampling/blend.h"
#include "engine/train/trainer.h"

/* Takes the first `samples`, with the sources in proportion to their sizes. If any rank has had a
 * signal it stops early, on all of them, and sets `abandoned`. */
Status scoring_run(Trainer *trainer, Blend *blend, int64_t samples, Control *control, int64_t step,
                   Score *score, bool *abandoned);
