/* What crosses the cut between two stages of a pipeline. A cut is named by the unit after it.
 *
 * A message holds the residual stream of this rank's own tokens and then what later layers take
 * from earlier units: their per-layer inputs, and lent keys and values. Its way back holds the
 * gradients of those. All work is queued on STREAM_COMPUTE, and a message is not read or written
 * once the turn that was given it has ended.
 */
#pragma once

#include "models/sharded_model.h"

/* Of a message for a micro-batch of that length, the same on both sides of the cut. Backward it is
 * 0 where nothing before the cut trains: then no message is sent, and no turn is taken there. */
int64_t cut_bytes(const ShardedModel *model, int unit, bool backward, int64_t seq_len);

/* At the end of a stage's forward pass, and at the start of the next stage's. */
void cut_pack_forward(const ShardedModel *model, int unit, const Pass *pass, Hidden hidden,
                      void *message);
Hidden cut_unpack_forward(const ShardedModel *model, int unit, const Pass *pass, void *message);

/* The same for the backward pass, where `d_hidden` is [tokens, hidden]. It may be left in the
 * message that brought it, which the stage's blocks then write. The side inputs' gradients lie in
 * the scratch, so no other backward turn may come between a stage's unpacking and its packing. */
void cut_pack_backward(const ShardedModel *model, int unit, const Pass *pass, const void *d_hidden,
                       void *message);
void *cut_unpack_backward(const ShardedModel *model, int unit, const Pass *pass, void *message);

/* Whether tensor ranks gather the stream's gradient when it has come back over the cut. */
bool cut_gathers(const ShardedModel *model, int unit);
