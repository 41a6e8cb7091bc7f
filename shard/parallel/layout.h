/* Where each tensor of a parameter group lies on one rank.
 *
 * A unit's tensors, after the tensor-parallel split, lie in one flat buffer at the same offsets on
 * every tensor rank, each matmul's operand on a 256-byte boundary. The buffer is padded to equal
 * shards, and a rank's shards of all units, end to end, are its state. Offsets count elements.
 *
 * The units of other pipeline ranks' stages are empty. Where a pipeline parts a tied head from the
 * embedding, the tensors that both use are a group of their own, which the head's rank has a copy
 * of, in the head's unit.
 */
#pragma once

#include "kernels/operations/update.h"
#include "shard/parallel/mesh.h"
#include "shard/parallel/stages.h"
#include "shard/parallel/tensor_table.h"

/* NF4's blocks run over the whole logical tensor, so that no mesh changes a value. A rank holds the
 * blocks that its part touches. */
typedef struct {
    int64_t room;         /* elements, in whole blocks; the same on every tensor rank */
    int64_t lead, stride; /* of the part's first element among those, and between its rows */
} Nf4Cover;

typedef struct {
    Box box;        /* this tensor rank's part, stored densely; may be empty */
    int64_t share;  /* the rows, or columns if they are split, that every part has room for */
    int64_t offset; /* in the unit */
    int replicas;   /* tensor ranks that hold this same part */
    int replica;    /* which of them this is */
    Region held;    /* all of the box or, in NF4, its cover */
    Nf4Cover cover;
} Placement;

enum { NO_UNIT = -1 };

typedef struct {
    int64_t size, shard_size;
    int64_t offset; /* of its shard in the state */
    int first_piece, end_piece;
    int ordinal; /* of a block among this rank's */
} Unit;

/* The part of one tensor that falls in this rank's shard. */
typedef struct {
    int tensor;
    Region region;
    int64_t offset; /* in the state */
} Piece;

/* The mesh's groups over which parameters are sharded, and over which the shards are copied. */
typedef struct {
    Group gather, reduce, replicate;
    bool stays_gathered; /* each rank holds every shard; only for what is frozen */
    bool tied;           /* a pipeline's first and last ranks each hold a copy */
    int64_t unbroken;    /* tensors and shards begin at multiples of so many elements; or 0 */
} Sharding;

#define DATA_PARALLEL_SHARDING                                                                     \
    ((Sharding){.gather = GROUP_GATHER, .reduce = GROUP_REDUCE, .replicate = GROUP_REPLICATE})
/* Of the tensors that are split by expert. */
Sharding expert_sharding(const Mesh *mesh);

typedef struct {
    const TensorTable *table;
    const Mesh *mesh;
    Sharding sharding;
    int shards, shard, copies, copy; /* how many there are of each, and which is this rank's */
    Placement *placements;           /* by tensor; zeros for those of other groups and stages */
    Unit *units;
    int blocks;    /* in this rank's stages */
    Piece *pieces; /* in state order */
    int piece_count;
    int64_t size; /* of the state, padding included */
} Layout;

/* This rank's part of a tensor along the tensor axis or in the expert group, with no offset yet. */
Placement tensor_place(const Tensor *tensor, const Mesh *mesh);

/* What a parameter group is a part of. */
typedef struct {
    const TensorTable *table;
    const Mesh *mesh;
    const Stages *stages;
} LayoutScope;

void layout_build(LayoutScope scope, int group, Sharding sharding, bool nf4, Layout *layout);
void layout_free(Layout *layout);

/* For a buffer that its weights are gathered from or into. */
static inline Sharers layout_gatherers(const Layout *layout) {
    return layout->shards > 1 ? mesh_group_sharers(layout->mesh, layout->sharding.gather) : 0;
}

/* Buffers for whole units are numbered alike wherever they are used: the embedding's, the head's,
 * and then a ring of at most `blocks`, in which this rank's blocks take turns. */
enum { EMBEDDING_BUFFER, HEAD_BUFFER, OUTER_BUFFERS };

int layout_home(const Layout *layout, int ring, int unit);
/* A buffer of a ring that is shorter than the blocks holds any of them. */
int64_t layout_buffer_size(const Layout *layout, int ring, int buffer);

/* Of the ranks that hold the same values, true on one, so that a sum counts each value once. */
bool piece_is_counted(const Layout *layout, const Piece *piece);

/* Elements `skip` to `skip + count` of a piece. */
Piece piece_slice(const Piece *piece, int64_t skip, int64_t count);
/* Keys stochastic rounding by the piece's logical position. */
Rounding piece_rounding(const Layout *layout, const Piece *piece, uint64_t key);
