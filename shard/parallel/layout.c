#include "shard/parallel/layout.h"

#include <stdlib.h>

#include "base/memory.h"

/* 256 bytes of the narrowest type. */
enum { ALIGNMENT = 128 };

Placement tensor_place(const Tensor *tensor, const Mesh *mesh) {
    int ranks = mesh->size[AXIS_TENSOR];
    int replicas = tensor->split == SPLIT_NONE ? ranks : tensor->by_kv_head ? mesh->kv_replicas : 1;
    Placement placement = {.box = tensor_box(tensor),
                           .replicas = replicas,
                           .replica = mesh->place[AXIS_TENSOR] % replicas};
    bool by_columns = tensor->split == SPLIT_COLUMNS;
    int64_t *first = by_columns ? &placement.box.column : &placement.box.row;
    int64_t *count = by_columns ? &placement.box.columns : &placement.box.rows;
    placement.share = round_up(divide_up(*count, ranks / replicas), tensor->granule);
    *first = mesh->place[AXIS_TENSOR] / replicas * placement.share;
    *count = max64(0, min64(placement.share, *count - *first));
    return placement;
}

static void add_piece(Layout *layout, int tensor, const Unit *unit) {
    const Placement *placement = &layout->placements[tensor];
    int64_t shard_start = layout->shard * unit->shard_size;
    int64_t first = max64(placement->offset, shard_start);
    int64_t end = min64(placement->offset + placement->box.rows * placement->box.columns,
                        shard_start + unit->shard_size);
    if (first < end)
        layout->pieces[layout->piece_count++] =
            (Piece){tensor,
                    {placement->box, first - placement->offset, end - first},
                    unit->offset + first - shard_start};
}

void layout_build(const TensorTable *table, int group, const Mesh *mesh, Sharding sharding,
                  Layout *layout) {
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
    for (int index = 0, end = 0; index < table->units; index++) {
        int first = end;
        int64_t used = 0;
        for (; end < table->count && table->tensors[end].unit == index; end++) {
            const Tensor *tensor = &table->tensors[end];
            if (tensor->group != group)
                continue;
            Placement *placement = &layout->placements[end];
            *placement = tensor_place(tensor, mesh);
            placement->offset = tensor->follows ? used : round_up(used, ALIGNMENT);
            used = placement->offset +
                   placement->share *
                       (tensor->split == SPLIT_COLUMNS ? tensor->rows : tensor->columns);
        }
        Unit *unit = &layout->units[index];
        unit->shard_size = round_up(divide_up(used, layout->shards), ALIGNMENT);
        unit->size = unit->shard_size * layout->shards;
        unit->offset = layout->size;
        layout->size += unit->shard_size;
        unit->first_piece = layout->piece_count;
        for (int tensor = first; tensor < end; tensor++)
            add_piece(layout, tensor, unit);
        unit->end_piece = layout->piece_count;
    }
}

void layout_free(Layout *layout) {
    free(layout->placements);
    free(layout->units);
    free(layout->pieces);
    *layout = (Layout){0};
}

int64_t layout_largest_block(const Layout *layout) {
    int64_t size = 0;
    for (int unit = block_unit(0); unit < head_unit(layout->table); unit++)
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
