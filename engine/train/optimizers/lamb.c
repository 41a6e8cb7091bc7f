/* LAMB as apex's FusedLAMB has it: AdamW, at a rate that each tensor multiplies by its trust ratio.
 *
 * A first sweep only adds up each tensor's two sums of squares, and one all-reduce completes them
 * all. The second works the moments out again, so nothing as large as the state is kept between.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/train/optimizers/optimizer.h"

typedef struct {
    Device *device;
    const Mesh *mesh;
    LambSquares *squares; /* by tensor, on the device */
    int64_t bytes;
} Lamb;

static void *lay_out(const OptimizerStates *states, Arena *arena) {
    const Layout *layout = states->items[0]->layout;
    Lamb *lamb = NEW(Lamb, 1);
    *lamb = (Lamb){.device = arena->device,
                   .mesh = layout->mesh,
                   .bytes = layout->table->count * (int64_t)sizeof(LambSquares)};
    lamb->squares = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, lamb->bytes);
    return lamb;
}

/* The parts of a fused tensor share their sums, and one that does not decay has no ratio. */
static AdamW operation(const OptimizerInput *input) {
    const Lamb *lamb = input->workspace;
    int tensor = input->piece.tensor;
    AdamW op = adamw_operation(input);
    if (input->weight_decay != 0)
        op.lamb = &lamb->squares[tensor - input->state->layout->table->tensors[tensor].in_hf.part];
    return op;
}

static void begin(void *workspace) {
    const Lamb *lamb = workspace;
    lamb->device->backend->zero(lamb->device, STREAM_COMPUTE, lamb->squares, lamb->bytes);
}

static void prepare(const OptimizerInput *input) {
    Device *device = input->state->device;
    AdamW op = operation(input);
    if (op.lamb && piece_is_counted(input->state->layout, &input->piece))
        device->backend->lamb_squares(device, &op);
}

static void combine(void *workspace) {
    const Lamb *lamb = workspace;
    Collective *world = lamb->mesh->groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64, lamb->bytes / dtype_size(DTYPE_F64), lamb->squares);
}

static void update(const OptimizerInput *input) {
    Device *device = input->state->device;
    AdamW op = operation(input);
    device->backend->adamw(device, &op);
}

const Optimizer lamb_optimizer = {.name = "lamb",
                                  .slots = {"exp_avg", "exp_avg_sq"},
                                  .prepares = {.reads = EVERY_SLOT},
                                  .updates = {EVERY_SLOT, EVERY_SLOT},
                                  .lay_out = lay_out,
                                  .free = free,
                                  .begin = begin,
                                  .prepare = prepare,
                                  .combine = combine,
                                  .update = update};
