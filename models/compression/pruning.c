#include "models/compression/pruning.h"

#include <stdlib.h>

#include "base/memory.h"

enum { KEY_BITS = 64, MAGNITUDE_BITS = 31, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS };

/* Weights are ranked by this: the magnitude, and then the earlier position first. */
static uint64_t key_of(float value, int64_t position) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint64_t)bits << (KEY_BITS - MAGNITUDE_BITS) |
           ~(uint64_t)position << MAGNITUDE_BITS >> MAGNITUDE_BITS;
}

/* The search for a matrix's lowest key that is kept, from its highest digit down. */
typedef struct {
    uint64_t key;     /* the digits so far, and then zeros */
    int64_t unplaced; /* of the weights that begin with those digits, how many are pruned */
} Threshold;

/* The selection in one unit. */
typedef struct {
    const Pruner *pruner;
    int unit;
    int64_t *first_matrix; /* by tensor */
    int64_t matrices;
    Threshold *thresholds; /* [matrices] */
    int known_bits;
} Selection;

static const TensorTable *table_of(const Pruner *pruner) {
    return pruner->groups->layout.table;
}

/* The matrices that a tensor of that unit has to prune. */
static int64_t matrices_in(const TensorTable *table, const Tensor *tensor, int unit) {
    return tensor->unit == unit && is_compressible(table, tensor) ? tensor_matrices(tensor) : 0;
}

void pruner_lay_out(Pruner *pruner, const Compression *compression, const ParamGroup *groups,
                    int count, Arena *arena) {
    *pruner = (Pruner){.groups = groups, .group_count = count, .compression = *compression};
    if (compression->pruned_share == 0)
        return;
    const TensorTable *table = table_of(pruner);
    int64_t most = 0, in_unit = 0;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        in_unit = tensor > table->tensors && tensor[-1].unit == tensor->unit ? in_unit : 0;
        in_unit += matrices_in(table, tensor, tensor->unit);
        most = max64(most, in_unit);
    }
    int64_t bytes = most * BINS * (int64_t)sizeof(double);
    pruner->histograms = arena_take(arena, MEMORY_HOST, PURPOSE_WORKSPACE, bytes);
    pruner->summed = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE, bytes);
}

/* Some neighbours in one row of one of the unit's matrices. */
typedef struct {
    int64_t matrix, position, count;
    float *values;
} Weights;

typedef void (*Visit)(const Selection *selection, Weights weights);

static void visit_chunk(const Selection *selection, const Piece *chunk, float *values,
                        Visit visit) {
    const Tensor *tensor = &table_of(selection->pruner)->tensors[chunk->tensor];
    int64_t each = tensor_elements(tensor) / tensor_matrices(tensor);
    for (int64_t done = 0, count; done < chunk->region.count; done += count) {
        Stretch stretch = region_stretch(&chunk->region, tensor->columns, done);
        int64_t position = stretch.position % each;
        count = min64(stretch.count, each - position);
        visit(selection, (Weights){selection->first_matrix[chunk->tensor] + stretch.position / each,
                                   position, count, values + done});
    }
}

typedef enum { SWEEP_COUNTING, SWEEP_MASKING } Sweep;

/* Counting takes each weight on only one of the ranks that hold it. Masking takes the values that
 * the visits leave as the mask. */
static Status sweep_piece(const Selection *selection, const State *state, const Piece *piece,
                          Sweep sweep, Visit visit) {
    if (sweep == SWEEP_COUNTING && !piece_is_counted(state->layout, piece))
        return OK;
    for (int64_t skip = 0; skip < piece->region.count; skip += STATE_CHUNK) {
        Piece chunk = piece_slice(piece, skip, min64(STATE_CHUNK, piece->region.count - skip));
        float *values;
        TRY(state_fetch_masters(state, &chunk, &values));
        visit_chunk(selection, &chunk, values, visit);
        if (sweep == SWEEP_MASKING)
            TRY(state_store_mask(state, &chunk));
    }
    return OK;
}

static Status sweep_unit(const Selection *selection, Sweep sweep, Visit visit) {
    const Pruner *pruner = selection->pruner;
    for (const ParamGroup *group = pruner->groups; group < pruner->groups + pruner->group_count;
         group++) {
        const Unit *unit = &group->layout.units[selection->unit];
        for (int i = unit->first_piece; i < unit->end_piece && group->state.settings.masked; i++)
            TRY(sweep_piece(selection, &group->state, &group->layout.pieces[i], sweep, visit));
    }
    return OK;
}

static void count_next_digits(const Selection *selection, Weights weights) {
    const Threshold *threshold = &selection->thresholds[weights.matrix];
    double *histogram = selection->pruner->histograms + weights.matrix * BINS;
    int known = selection->known_bits;
    uint64_t unknown = ~(uint64_t)0 >> known;
    for (int64_t i = 0; i < weights.count && threshold->unplaced > 0; i++) {
        uint64_t key = key_of(weights.values[i], weights.position + i);
        if ((key & ~unknown) == threshold->key)
            histogram[key << known >> (KEY_BITS - DIGIT_BITS)]++;
    }
}

static Status sum_histograms(const Selection *selection) {
    const Pruner *pruner = selection->pruner;
    Collective *world = pruner->groups->layout.mesh->groups[GROUP_WORLD];
    if (!world)
        return OK;
    Device *device = world->device;
    int64_t count = selection->matrices * BINS, bytes = count * (int64_t)sizeof(double);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, pruner->summed, pruner->histograms, bytes});
    collective_all_reduce(world, DTYPE_F64, count, pruner->summed);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, pruner->histograms, pruner->summed, bytes});
    return device_wait_stream(device, STREAM_COMPUTE);
}

/* Takes the lowest digit that a weight has which is kept. */
static void take_next_digit(const double *histogram, int known_bits, Threshold *threshold) {
    uint64_t digit = 0;
    if (threshold->unplaced == 0)
        return;
    for (; histogram[digit] <= (double)threshold->unplaced; digit++)
        threshold->unplaced -= (int64_t)histogram[digit];
    threshold->key |= digit << (KEY_BITS - DIGIT_BITS) >> known_bits;
}

static bool is_settled(const Selection *selection) {
    for (int64_t i = 0; i < selection->matrices; i++)
        if (selection->thresholds[i].unplaced > 0)
            return selection->known_bits >= KEY_BITS;
    return true;
}

static Status find_thresholds(Selection *selection) {
    double *histograms = selection->pruner->histograms;
    for (selection->known_bits = 0; !is_settled(selection); selection->known_bits += DIGIT_BITS) {
        memset(histograms, 0, (size_t)selection->matrices * BINS * sizeof *histograms);
        TRY(sweep_unit(selection, SWEEP_COUNTING, count_next_digits));
        TRY(sum_histograms(selection));
        for (int64_t i = 0; i < selection->matrices; i++)
            take_next_digit(histograms + i * BINS, selection->known_bits,
                            &selection->thresholds[i]);
    }
    return OK;
}

static void keep_from_threshold(const Selection *selection, Weights weights) {
    uint64_t threshold = selection->thresholds[weights.matrix].key;
    for (int64_t i = 0; i < weights.count; i++)
        weights.values[i] = key_of(weights.values[i], weights.position + i) >= threshold;
}

/* Rows, tensor ranks' parts, shards and chunks all begin with a run. */
static void keep_two_of_four(const Selection *selection, Weights weights) {
    (void)selection;
    for (float *run = weights.values; run < weights.values + weights.count; run += PRUNING_RUN) {
        uint64_t keys[PRUNING_RUN];
        for (int i = 0; i < PRUNING_RUN; i++)
            keys[i] = key_of(run[i], i);
        for (int i = 0; i < PRUNING_RUN; i++) {
            int larger = 0;
            for (int other = 0; other < PRUNING_RUN; other++)
                larger += keys[other] > keys[i];
            run[i] = larger < PRUNING_RUN / 2;
        }
    }
}

/* Rounded down, but not from a whole number that the share's binary form falls just short of. */
static int64_t pruned_count(double share, int64_t elements) {
    return min64((int64_t)(share * (double)elements * (1 + 0x1p-50)), elements - 1);
}

static void list_matrices(Selection *selection) {
    const TensorTable *table = table_of(selection->pruner);
    double share = selection->pruner->compression.pruned_share;
    for (int i = 0; i < table->count; i++) {
        int64_t count = matrices_in(table, &table->tensors[i], selection->unit);
        selection->first_matrix[i] = selection->matrices;
        for (int64_t matrix = 0; matrix < count; matrix++)
            APPEND(selection->thresholds, selection->matrices) = (Threshold){
                .unplaced = pruned_count(share, tensor_elements(&table->tensors[i]) / count)};
    }
}

static Status choose_in_unit(const Pruner *pruner, int unit) {
    Selection selection = {pruner, unit, .first_matrix = NEW(int64_t, table_of(pruner)->count)};
    list_matrices(&selection);
    Status status = find_thresholds(&selection);
    if (status == OK)
        status =
            sweep_unit(&selection, SWEEP_MASKING,
                       pruner->compression.two_of_four ? keep_two_of_four : keep_from_threshold);
    free(selection.first_matrix);
    free(selection.thresholds);
    return status;
}

Status pruner_choose(const Pruner *pruner) {
    if (!compression_prunes(&pruner->compression))
        return OK;
    TRY(device_wait_stream(pruner->groups->state.device, STREAM_COMPUTE));
    for (int unit = 0; unit < table_of(pruner)->units; unit++)
        TRY(choose_in_unit(pruner, unit));
    return OK;
}

bool pruning_splits_over(const TensorTable *table, int tensor_ranks) {
    Mesh last = mesh_at((MeshShape){.size[AXIS_TENSOR] = tensor_ranks}, tensor_ranks - 1);
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (!is_compressible(table, tensor) || tensor->split != SPLIT_COLUMNS)
            continue;
        Placement part = tensor_place(tensor, &last);
        if (part.share % PRUNING_RUN != 0 || part.box.columns == 0)
            return false;
    }
    return true;
}
