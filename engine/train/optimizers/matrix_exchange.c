#include "engine/train/optimizers/matrix_exchange.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

typedef struct {
    const State *state;
    int tensor;
    int64_t first_row; /* in the tensor */
    MatrixShape shape;
    int owner;
} Matrix;

typedef struct {
    Matrix *items;
    int count;
} Matrices;

/* What one rank holds of a matrix. */
typedef struct {
    int64_t offset;   /* in its state */
    int64_t position; /* in the matrix, as an OwnedMatrix lies */
    int64_t count;
} Part;

static int64_t elements_of(MatrixShape shape) {
    return shape.rows * shape.columns;
}

static int64_t short_side(MatrixShape shape) {
    return min64(shape.rows, shape.columns);
}

static int stage_ranks(const Mesh *mesh) {
    return mesh_group_size(mesh, GROUP_WORLD) / mesh->size[AXIS_PIPELINE];
}

static int stage_first_rank(const Mesh *mesh) {
    return mesh->place[AXIS_PIPELINE] * stage_ranks(mesh);
}

static const Tensor *tensor_of(const Matrix *matrix) {
    return &matrix->state->layout->table->tensors[matrix->tensor];
}

/* Multiplying a matrix by its transpose takes its elements times its short side. */
static int by_falling_work(const void *left, const void *right) {
    const Matrix *a = left, *b = right;
    double more = (double)elements_of(b->shape) * (double)short_side(b->shape) -
                  (double)elements_of(a->shape) * (double)short_side(a->shape);
    return more > 0 ? 1 : more < 0 ? -1 : a->tensor - b->tensor;
}

/* The first matrix of each of the stage's tensors that are stacks, or that are not. */
static Matrices list_tensors(const OptimizerStates *states, bool stacks) {
    Matrices list = {0};
    for (int i = 0; i < states->count; i++) {
        const Layout *layout = states->items[i]->layout;
        for (int index = 0; index < layout->table->count; index++) {
            const Tensor *tensor = &layout->table->tensors[index];
            if (layout->placements[index].share > 0 && (tensor->stack > 0) == stacks)
                APPEND(list.items, list.count) = (Matrix){.state = states->items[i],
                                                          .tensor = index,
                                                          .shape = tensor_matrix_shape(tensor)};
        }
    }
    return list;
}

/* Up the ranks and down again, so that none always has the largest of a round. */
static void deal(const Mesh *mesh, const Matrices *list) {
    int ranks = stage_ranks(mesh);
    if (list->count > 1)
        qsort(list->items, (size_t)list->count, sizeof *list->items, by_falling_work);
    for (int i = 0; i < list->count; i++)
        list->items[i].owner =
            stage_first_rank(mesh) + (i / ranks % 2 ? ranks - 1 - i % ranks : i % ranks);
}

static bool is_whole_on_every_rank(const Matrix *matrix) {
    const Layout *layout = matrix->state->layout;
    return layout->shards == 1 &&
           layout->placements[matrix->tensor].replicas == layout->mesh->size[AXIS_TENSOR];
}

/* The most that any rank's inbox takes of them. */
static int64_t room_for_dealt(const Mesh *mesh, const Matrices *dealt) {
    int64_t *rooms = NEW(int64_t, stage_ranks(mesh)), most = 0;
    for (const Matrix *matrix = dealt->items; matrix < dealt->items + dealt->count; matrix++) {
        int64_t *room = &rooms[matrix->owner - stage_first_rank(mesh)];
        *room += is_whole_on_every_rank(matrix) ? 0 : elements_of(matrix->shape);
        most = max64(most, *room);
    }
    free(rooms);
    return most;
}

/* Of the matrices that begin in a rank's shard of a unit, only the last can end in another's. */
static int64_t room_for_stacks(const Matrices *stacks) {
    int64_t room = 0, largest = 0;
    for (int i = 0; i < stacks->count; i++) {
        const Matrix *stack = &stacks->items[i];
        if (i > 0 && (stack->state != stack[-1].state ||
                      tensor_of(stack)->unit != tensor_of(stack - 1)->unit)) {
            room += largest;
            largest = 0;
        }
        if (stack->state->layout->shards > 1)
            largest = max64(largest, elements_of(stack->shape));
    }
    return room + largest;
}

/* A unit's tensors lie at the same offsets on every rank. */
static Part part_of(const Matrix *matrix, const Mesh *holder) {
    const Layout *layout = matrix->state->layout;
    const Tensor *tensor = tensor_of(matrix);
    const Unit *unit = &layout->units[tensor->unit];
    Box box = tensor_place(tensor, holder).box;
    int64_t first_row = max64(box.row, matrix->first_row),
            end_row = min64(box.row + box.rows, matrix->first_row + matrix->shape.rows);
    int64_t start = layout->placements[matrix->tensor].offset + (first_row - box.row) * box.columns;
    int64_t shard_start = mesh_group_rank(holder, layout->sharding.gather) * unit->shard_size;
    int64_t first = max64(start, shard_start),
            end =
                min64(start + (end_row - first_row) * box.columns, shard_start + unit->shard_size);
    int64_t box_position =
        box.column * matrix->shape.rows + (first_row - matrix->first_row) * box.columns;
    return (Part){unit->offset + first - shard_start, box_position + first - start,
                  max64(end - first, 0)};
}

/* Of the ranks that hold the same values, the owner takes them from the nearest. */
static bool is_source(const Matrix *matrix, const Mesh *holder, const Mesh *owner) {
    return holder->place[AXIS_REPLICATE] == owner->place[AXIS_REPLICATE] &&
           tensor_place(tensor_of(matrix), holder).replica ==
               tensor_place(tensor_of(matrix), owner).replica;
}

static void add_transfer(MatrixMoves *moves, Transfer transfer) {
    APPEND(moves->transfers, moves->transfer_count) = transfer;
}

static void add_copy(MatrixMoves *moves, Bf16 *to, const Bf16 *from, int64_t bytes) {
    APPEND(moves->copies, moves->copy_count) = (Copy){COPY_ON_DEVICE, to, from, bytes};
}

static void plan_as_holder(MatrixExchange *exchange, const Matrix *matrix) {
    Part part = part_of(matrix, exchange->mesh);
    if (part.count == 0)
        return;
    Mesh owner = mesh_of_rank(exchange->mesh, matrix->owner);
    Bf16 *held = matrix_exchange_at(exchange, matrix->state, part.offset);
    int64_t bytes = part.count * (int64_t)sizeof(Bf16);
    if (is_source(matrix, exchange->mesh, &owner))
        add_transfer(&exchange->to_owners, transfer_send(matrix->owner, held, bytes));
    add_transfer(&exchange->to_holders, transfer_receive(matrix->owner, held, bytes));
}

/* A matrix that its owner holds whole stays where it is. `used` counts the inbox's elements. */
static void plan_as_owner(MatrixExchange *exchange, const Matrix *matrix, int64_t *used) {
    const Mesh *mesh = exchange->mesh;
    Part own = part_of(matrix, mesh);
    bool stays = own.count == elements_of(matrix->shape);
    Bf16 *values =
        stays ? matrix_exchange_at(exchange, matrix->state, own.offset) : exchange->inbox + *used;
    *used += stays ? 0 : elements_of(matrix->shape);
    APPEND(exchange->owned, exchange->owned_count) =
        (OwnedMatrix){matrix->shape,
                      tensor_of(matrix)->split == SPLIT_COLUMNS
                          ? matrix->state->layout->placements[matrix->tensor].share
                          : matrix->shape.columns,
                      values};
    for (int i = 0; i < stage_ranks(mesh); i++) {
        Mesh holder = mesh_of_rank(mesh, stage_first_rank(mesh) + i);
        Part part = part_of(matrix, &holder);
        if (part.count == 0 || (holder.rank == mesh->rank && stays))
            continue;
        Bf16 *place = values + part.position;
        int64_t bytes = part.count * (int64_t)sizeof(Bf16);
        if (holder.rank == mesh->rank) {
            Bf16 *held = matrix_exchange_at(exchange, matrix->state, part.offset);
            add_copy(&exchange->to_owners, place, held, bytes);
            add_copy(&exchange->to_holders, held, place, bytes);
            continue;
        }
        if (is_source(matrix, &holder, mesh))
            add_transfer(&exchange->to_owners, transfer_receive(holder.rank, place, bytes));
        add_transfer(&exchange->to_holders, transfer_send(holder.rank, place, bytes));
    }
}

/* Any two ranks come to the matrices that pass between them in the same order. */
static void plan(MatrixExchange *exchange, const Matrix *matrix, int64_t *used) {
    if (matrix->owner == exchange->mesh->rank)
        plan_as_owner(exchange, matrix, used);
    else
        plan_as_holder(exchange, matrix);
}

/* An expert's matrix goes to the shard in which it begins, and to each replica in turn. */
static void plan_stack(MatrixExchange *exchange, Matrix matrix, int64_t *used) {
    const Layout *layout = matrix.state->layout;
    const Placement *placement = &layout->placements[matrix.tensor];
    const Mesh *mesh = exchange->mesh;
    int64_t shard_size = layout->units[tensor_of(&matrix)->unit].shard_size;
    for (int64_t i = 0; i < placement->box.rows / matrix.shape.rows; i++) {
        int shard = (int)((placement->offset + i * elements_of(matrix.shape)) / shard_size);
        int copy = (int)((matrix.tensor + i) % layout->copies);
        matrix.first_row = placement->box.row + i * matrix.shape.rows;
        matrix.owner = mesh->rank +
                       (shard - layout->shard) * mesh_group_stride(mesh, layout->sharding.gather) +
                       (copy - layout->copy) * mesh_group_stride(mesh, layout->sharding.replicate);
        plan(exchange, &matrix, used);
    }
}

static void note_sizes(MatrixExchange *exchange, const Matrices *list) {
    for (const Matrix *matrix = list->items; matrix < list->items + list->count; matrix++) {
        exchange->most_elements = max64(exchange->most_elements, elements_of(matrix->shape));
        exchange->longest_short_side =
            max64(exchange->longest_short_side, short_side(matrix->shape));
    }
}

static Bf16 *take(Arena *arena, int64_t elements) {
    return arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, elements * (int64_t)sizeof(Bf16));
}

void matrix_exchange_lay_out(MatrixExchange *exchange, const OptimizerStates *states,
                             Arena *arena) {
    const Mesh *mesh = states->items[0]->layout->mesh;
    *exchange = (MatrixExchange){.device = arena->device, .mesh = mesh, .states = *states};
    Matrices dealt = list_tensors(states, false), stacks = list_tensors(states, true);
    deal(mesh, &dealt);
    note_sizes(exchange, &dealt);
    note_sizes(exchange, &stacks);
    for (int i = 0; i < states->count; i++)
        exchange->arrays[i] = take(arena, states->items[i]->layout->size);
    int64_t room = room_for_dealt(mesh, &dealt) + room_for_stacks(&stacks), used = 0;
    exchange->inbox = take(arena, room);
    if (arena->device && device_check(arena->device) == OK) {
        for (int i = 0; i < dealt.count; i++)
            plan(exchange, &dealt.items[i], &used);
        for (int i = 0; i < stacks.count; i++)
            plan_stack(exchange, stacks.items[i], &used);
    }
    assert(used <= room);
    free(dealt.items);
    free(stacks.items);
}

static void free_moves(MatrixMoves *moves) {
    free(moves->transfers);
    free(moves->copies);
}

void matrix_exchange_free(MatrixExchange *exchange) {
    free(exchange->owned);
    free_moves(&exchange->to_owners);
    free_moves(&exchange->to_holders);
    *exchange = (MatrixExchange){0};
}

Bf16 *matrix_exchange_at(const MatrixExchange *exchange, const State *state, int64_t offset) {
    int i = 0;
    while (exchange->states.items[i] != state)
        i++;
    return exchange->arrays[i] + offset;
}

static void move(const MatrixExchange *exchange, const MatrixMoves *moves) {
    for (int i = 0; i < moves->copy_count; i++)
        exchange->device->backend->copy(exchange->device, STREAM_COMPUTE, &moves->copies[i]);
    if (moves->transfer_count > 0)
        collective_transfer(exchange->mesh->groups[GROUP_WORLD], moves->transfers,
                            moves->transfer_count);
}

void matrix_exchange_gather(const MatrixExchange *exchange) {
    move(exchange, &exchange->to_owners);
}

void matrix_exchange_scatter(const MatrixExchange *exchange) {
    move(exchange, &exchange->to_holders);
}
