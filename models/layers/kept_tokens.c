#include "models/layers/kept_tokens.h"

#include <stdlib.h>

#include "base/memory.h"

static int own_member(const Mesh *mesh) {
    return mesh->rank % kept_ranks(mesh);
}

static int rank_of(const Mesh *mesh, int member) {
    return mesh->rank - own_member(mesh) + member;
}

ContextRun kept_own_run(const Mesh *mesh, int member, int64_t tokens) {
    Mesh other = mesh_of_rank(mesh, rank_of(mesh, member));
    return pass_own_run(&other, tokens);
}

/* Only a row that began on another rank can have more slots here than tokens. */
int64_t kept_room(const Mesh *mesh, int64_t tokens, int64_t slots, int64_t granule) {
    return min64(slots, kept_own_run(mesh, 0, tokens).count + granule);
}

Pass kept_pass(const Pass *pass, const KeptTokens *kept) {
    MicroBatch batch = pass->batch;
    batch.whole = (WholeRows){kept->places, batch.seq_len, batch.documents};
    batch.seq_len = kept->seq_len;
    if (batch.documents.starts)
        batch.documents = kept->documents;
    if (batch.examples.documents) {
        batch.examples.bounds = kept->table;
        batch.examples.sequences = kept->sequences;
    } else {
        batch.lengths = kept->table;
    }
    Pass shorter = *pass;
    pass_begin(&shorter, &batch);
    return shorter;
}

static ContextRun overlap(ContextRun a, ContextRun b) {
    int64_t first = max64(a.first, b.first);
    return (ContextRun){first, min64(a.first + a.count, b.first + b.count) - first};
}

/* Slots, and the buffer that this rank has its own run of them in. */
typedef struct {
    ContextRun own;
    void *rows;
} Side;

static void *row_at(const Pass *pass, Side side, int64_t slot) {
    return pass_rows(pass, side.rows, slot - side.own.first);
}

static ContextRun slots_of_own_tokens(const KeptTokens *kept, int member) {
    return (ContextRun){kept->cuts[member], kept->cuts[member + 1] - kept->cuts[member]};
}

typedef enum { TO_SHORTER, FROM_SHORTER } Way;

/* Between the scratch's `taken` and this rank's own rows of the shorter pass. */
static void even_out(const KeptTokens *kept, const Pass *pass, Way way, void *shorter) {
    const Mesh *mesh = pass_mesh(pass);
    int self = own_member(mesh), count = 0;
    int64_t slots = pass->batch.rows * kept->seq_len;
    int64_t row_bytes = pass->hidden * dtype_size(pass->dtype);
    Side taken = {slots_of_own_tokens(kept, self), pass->scratch->dropping.taken};
    Side even = {kept_own_run(mesh, self, slots), shorter};
    Transfer *transfers = NEW(Transfer, 2 * kept_ranks(mesh));
    for (int member = 0; member < kept_ranks(mesh); member++) {
        ContextRun theirs = overlap(taken.own, kept_own_run(mesh, member, slots));
        ContextRun ours = overlap(even.own, slots_of_own_tokens(kept, member));
        if (member != self && theirs.count > 0)
            transfers[count++] =
                (Transfer){rank_of(mesh, member), way == TO_SHORTER,
                           row_at(pass, taken, theirs.first), theirs.count * row_bytes};
        if (member != self && ours.count > 0)
            transfers[count++] = (Transfer){rank_of(mesh, member), way == FROM_SHORTER,
                                            row_at(pass, even, ours.first), ours.count * row_bytes};
    }
    ContextRun stays = overlap(taken.own, even.own);
    if (stays.count > 0)
        pass->device->backend->copy(
            pass->device, STREAM_COMPUTE,
            &(Copy){COPY_ON_DEVICE, row_at(pass, way == TO_SHORTER ? even : taken, stays.first),
                    row_at(pass, way == TO_SHORTER ? taken : even, stays.first),
                    stays.count * row_bytes});
    if (count > 0)
        collective_transfer(mesh->groups[GROUP_WORLD], transfers, count);
    free(transfers);
}

static int64_t room_of(const KeptTokens *kept, const Pass *pass) {
    return kept_room(pass_mesh(pass), pass_all_tokens(pass), pass->batch.rows * kept->seq_len,
                     pass->scratch->dropping.granule);
}

/* Rows are moved by an embedding's lookup. */
static void look_up(const Pass *pass, EmbeddingForward op) {
    op.dtype = pass->dtype;
    op.width = pass->hidden;
    pass->device->backend->embedding_forward(pass->device, &op);
}

void own_rows_select(const Pass *pass, const int32_t *rows, bool keeps_others, const void *from,
                     void *to) {
    look_up(pass, (EmbeddingForward){.tokens = pass->own_count,
                                     .table_rows = pass->own_count,
                                     .ids = rows,
                                     .table = from,
                                     .out = to,
                                     .keeps_others = keeps_others});
}

void kept_tokens_take(const KeptTokens *kept, const Pass *pass, const void *all, void *shorter) {
    bool is_shared = kept_ranks(pass_mesh(pass)) > 1;
    look_up(pass, (EmbeddingForward){.tokens = room_of(kept, pass),
                                     .table_rows = pass->own_count,
                                     .ids = kept->taken,
                                     .table = all,
                                     .out = is_shared ? pass->scratch->dropping.taken : shorter});
    if (is_shared)
        even_out(kept, pass, TO_SHORTER, shorter);
}

void kept_tokens_put_back(const KeptTokens *kept, const Pass *pass, void *shorter, void *all) {
    bool is_shared = kept_ranks(pass_mesh(pass)) > 1;
    if (is_shared)
        even_out(kept, pass, FROM_SHORTER, shorter);
    look_up(pass, (EmbeddingForward){.tokens = pass->own_count,
                                     .table_rows = room_of(kept, pass),
                                     .ids = kept->returned,
                                     .table = is_shared ? pass->scratch->dropping.taken : shorter,
                                     .out = all,
                                     .keeps_others = true});
}
