/* Token dropping: the tokens of a micro-batch that one block sees, as a micro-batch of shorter
 * rows.
 *
 * Those rows end in a little padding, so that libraries meet few lengths. It has no gradient, and
 * no token sees it. Context and tensor ranks share the shorter rows evenly, as they do any. Kept
 * tokens stay in order, so a rank's are a run of them, and only the ends of that run go to other
 * ranks.
 */
#pragma once

#include "models/layers/pass.h"

enum { LEFT_OUT = -1 };

/* Of one layer and one micro-batch. The host chooses them, and the arrays are on the device. A slot
 * is a token of the shorter rows. */
struct KeptTokens {
    int64_t seq_len; /* of those; 0 in the first and last layers, which see all */
    /* [slots]: each one's token. Padding has its row's last. */
    const int32_t *places;
    Documents documents;      /* like a MicroBatch's, as are the next two */
    const int32_t *table;     /* the rows' lengths, or the examples' bounds */
    const int32_t *sequences; /* of examples */

    /* [kept_ranks() + 1] on the host: the slots of each rank's own tokens begin at these. */
    int64_t *cuts;
    const int32_t *taken;    /* [kept_room()]: for each of those here its own token, or LEFT_OUT */
    const int32_t *returned; /* [own]: for each own token its place among those, or LEFT_OUT */
    /* [own], in an encoder: the token itself if the layer below has kept it, and otherwise
     * LEFT_OUT.
     */
    const int32_t *from_below;
};

static inline bool layer_drops_tokens(int64_t layers, int layer) {
    return layer > 0 && layer < layers - 1;
}

/* Those that share a micro-batch. They are neighbours, in the order of their own tokens. */
static inline int kept_ranks(const Mesh *mesh) {
    return mesh->size[AXIS_TENSOR] * mesh->size[AXIS_CONTEXT];
}

/* The tokens that one of them has as its own, of a micro-batch of so many. */
ContextRun kept_own_run(const Mesh *mesh, int member, int64_t tokens);
/* No rank's own tokens have more slots, where rows have less than `granule` of padding. */
int64_t kept_room(const Mesh *mesh, int64_t tokens, int64_t slots, int64_t granule);

/* The pass over the shorter rows. It has the same buffers. */
Pass kept_pass(const Pass *pass, const KeptTokens *kept);

/* Between this rank's own rows of the pass and its own of the shorter one, [own, hidden] each. The
 * first gives padding zeros, and the second leaves the dropped tokens' rows as they are. */
void kept_tokens_take(const KeptTokens *kept, const Pass *pass, const void *all, void *shorter);
void kept_tokens_put_back(const KeptTokens *kept, const Pass *pass, void *shorter, void *all);

/* to[t] = from[rows[t]] for each own token. For LEFT_OUT it is zeros, unless it `keeps_others`. */
void own_rows_select(const Pass *pass, const int32_t *rows, bool keeps_others, const void *from,
                     void *to);
