#include "shard/parallel/layout.h"

#include <stdlib.h>

#include "base/memory.h"

/* The fewest elements that are a multiple of 256 bytes: in bf16, and in NF4. */
enum { ALIGNMENT = 128, NF4_ALIGNMENT = 64 * NF4_BLOCK };

Sharding expert_sharding(const Mesh *mesh) {
    if (mesh->experts == mesh->size[AXIS_TENSOR])
        return DATA_PARALLEL_SHARDING;
    return (Sharding){
        .gather = GROUP_EXPERT_GATHER, .reduce = GROUP_EXPERT_REDUCE, .replicate = GROUP_REPLICATE};
}

Placement tensor_place(const Tensor *tensor, const Mesh *mesh) {
    Group over = tensor->split == SPLIT_EXPERTS ? GROUP_EXPERT : GROUP_TENSOR;
    int ranks = mesh_group_size(mesh, over), rank = mesh_group_rank(mesh, over);
    int replicas = tensor->split == SPLIT_NONE ? ranks : tensor->by_kv_head ? mesh->kv_replicas : 1;
    Placement placement = {
        .box = tensor_box(tensor), .replicas = replicas, .replica = rank % replicas};
    bool by_columns = tensor->split == SPLIT_COLUMNS;
    int64_t *first = by_columns ? &placement.box.column : &placement.box.row;
    int64_t *count = by_columns ? &placement.box.columns : &placement.box.rows;
    placement.share = round_up(divide_up(*count, ranks / replicas), tensor->granule);
    *first = rank / replicas * placement.share;
    *count = max64(0, min64(placement.share, *count - *first));
    placement.held = (Region){placement.box, 0, placement.box.rows * placement.box.columns};
    return placement;
}

/* For `count` elements that start at a multiple of `count`. */
static int64_t cover_room(int64_t count) {
    return count % NF4_BLOCK == 0 ? count : round_up(count, NF4_BLOCK) + NF4_BLOCK;
}

static void cover_with_blocks(const Tensor *tensor, Placement *placement) {
    const Box *box = &placement->box;
    int64_t columns = tensor->columns, size = tensor_elements(tensor);
    if (box->columns == columns) {
        int64_t lead = box->row * columns % NF4_BLOCK, first = box->row * columns - lead;
        int64_t end = min64(round_up((box->row + box->rows) * columns, NF4_BLOCK), size);
        int64_t rows = tensor->split == SPLIT_COLUMNS ? tensor->rows : placement->share;
        placement->held = (Region){tensor_box(tensor), first, end - first};
        placement->cover = (Nf4Cover){cover_room(rows * columns), lead, columns};
    } else if (columns % NF4_BLOCK == 0) {
        int64_t lead = box->column % NF4_BLOCK, wide = round_up(lead + box->columns, NF4_BLOCK);
        placement->held = (Region){{0, box->column - lead, box->rows, wide}, 0, box->rows * wide};
        placement->cover = (Nf4Cover){box->rows * cover_room(placement->share), lead, wide};
    } else { /* blocks cross from row to row, so it takes them all */
        placement->held = (Region){tensor_box(tensor), 0, size};
        placement->cover = (Nf4Cover){round_up(size, NF4_BLOCK), box->column, columns};
    }
}

/* The least multiple of `least` that keeps the group's unbroken runs whole. */
static int64_t alignment_of(const Layout *layout, int64_t least) {
    int64_t run = max64(layout->sharding.unbroken, 1), alignment = run;
    while (alignment % least != 0)
        alignment += run;
    return alignment;
}

/* Places a tensor after `used` elements of its unit, and gives where it ends. */
static int64_t place(Layout *layout, int index, bool nf4, int64_t used) {
    const Tensor *tensor = &layout->table->tensors[index];
    Placement *placement = &layout->placements[index];
    *placement = tensor_place(tensor, layout->mesh);
    bool follows = tensor->follows && tensor[-1].group == tensor->group && !nf4;
    placement->offset = follows ? used : round_up(used, alignment_of(layout, ALIGNMENT));
    if (!nf4)
        return placement->offset +
               placement->share * (tensor->split == SPLIT_COLUMNS ? tensor->rows : tensor->columns);
    cover_with_blocks(tensor, placement);
    return placement->offset + placement->cover.room;
}

static void add_piece(Layout *layout, int tensor, const Unit *unit) {
    const Placement *placement = &layout->placements[tensor];
    int64_t shard_start = layout->shard * unit->shard_size;
    int64_t first = max64(placement->offset, shard_start);
    const Region *held = &placement->held;
    int64_t end = min64(placement->offset + held->count, shard_start + unit->shard_size);
    if (first < end)
        layout->pieces[layout->piece_count++] =
            (Piece){tensor,
                    {held->box, held->first + first - placement->offset, end - first},
                    unit->offset + first - shard_start};
}

/* A unit's tensors in the table, from `first` to below `end`. */
typedef struct {
    int first, end;
} TensorRange;

static void add_unit(Layout *layout, int group, bool nf4, TensorRange tensors, Unit *unit) {
    int64_t used = 0;
    for (int tensor = tensors.first; tensor < tensors.end; tensor++)
        if (layout->table->tensors[tensor].group == group)
            used = place(layout, tensor, nf4, used);
    unit->shard_size = round_up(divide_up(used, layout->shards),
                                nf4 ? NF4_ALIGNMENT : alignment_of(layout, ALIGNMENT));
    unit->size = unit->shard_size * layout->shards;
    unit->offset = layout->size;
    layout->size += unit->shard_size;
    unit->first_piece = layout->piece_count;
    for (int tensor = tensors.first; tensor < tensors.end; tensor++)
        add_piece(layout, tensor, unit);
    unit->end_piece = layout->piece_count;
}

static void multiply_copies(Layout *layout, int copies, int copy) {
    layout->copy = layout->copy * copies + copy;
    layout->copies *= copies;
}

void layout_build(LayoutScope scope, int group, Sharding sharding, bool nf4, Layout *layout) {
    const TensorTable *table = scope.table;
    const Mesh *mesh = scope.mesh;
    int rank = mesh->place[AXIS_PIPELINE];
    bool copies_tied = sharding.tied && stages_holds(scope.stages, rank, head_unit(table));
    *layout = (Layout){.table = table,
                       .mesh = mesh,
                       .sharding = sharding,
                       .shards = mesh_group_size(mesh, sharding.gather),
                       .shard = mesh_group_rank(mesh, sharding.gather),
                       .copies = mesh_group_size(mesh, sharding.replicate),
                       .copy = mesh_group_rank(mesh, sharding.replicate),
                       .placements = NEW(Placement, table->count),
                       .units = NEW(Unit, table->units),
                       .pieces = NEW(Piece, table->count)};
    if (sharding.stays_gathered) {
        multiply_copies(layout, layout->shards, layout->shard);
        layout->shard = 0;
        layout->shards = 1;
    }
    if (sharding.tied)
        multiply_copies(layout, 2, copies_tied);
    TensorRange tensors = {0, 0};
    for (int unit = 0; unit < table->units; unit++) {
        tensors.first = tensors.end;
        while (tensors.end < table->count && table->tensors[tensors.end].unit == unit)
            tensors.end++;
        bool holds = stages_holds(scope.stages, rank, unit);
        if (holds && is_block_unit(table, unit))
            layout->units[unit].ordinal = layout->blocks++;
        if (copies_tied ? unit == EMBEDDING_UNIT : holds)
            add_unit(layout, group, nf4, tensors,
                     &layout->units[copies_tied ? head_unit(table) : unit]);
    }
}

void layout_free(Layout *layout) {
    free(layout->placements);
    free(layout->units);
    free(layout->pieces);
    *layout = (Layout){0};
}

int layout_home(const Layout *layout, int ring, int unit) {
    if (is_block_unit(layout->table, unit))
        return OUTER_BUFFERS + layout->units[unit].ordinal % (int)max64(ring, 1);
    return unit == EMBEDDING_UNIT ? EMBEDDING_BUFFER : HEAD_BUFFER;
}

int64_t layout_buffer_size(const Layout *layout, int ring, int buffer) {
    bool holds_any = buffer >= OUTER_BUFFERS && ring < layout->blocks;
    int64_t size = 0;
    for (int unit = 0; unit < layout->table->units; unit++)
        if (holds_any ? is_block_unit(layout->table, unit)
                      : layout_home(layout, ring, unit) == buffer)
            size = max64(size, layout->units[unit].size);
    return size;
}

bool piece_is_counted(const Layout *layout, const Piece *piece) {
    return layout->copy == 0 && layout->placements[piece->tensor].replica == 0;
}

Piece piece_slice(const Piece *piece, int64_t skip, int64_t count) {
    return (Piece){piece->tensor,
                   {piece->region.box, piece->region.first + skip, count},
                   piece->offset + skip};
}

Rounding piece_rounding(const Layout *layout, const Piece *piece, uint64_t key) {
    const Box *box = &piece->region.box;
    int64_t columns = layout->table->tensors[piece->tensor].columns;
    return (Rounding){.key = random_key(key, (uint64_t)piece->tensor),
                      .origin = box->row * columns + box->column,
                      .first = piece->region.first,
                      .box_columns = box->columns,
                      .tensor_columns = columns};
}
