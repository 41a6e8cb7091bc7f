#include "checkpoint/hf/hf_layout.h"

int hf_slices(const Tensor *tensor) {
    const StackFiles *stack = tensor->in_hf.stack;
    return stack && stack->down ? (int)(tensor->rows / tensor->in_hf.run) : 0;
}

bool hf_is_published_apart(const Tensor *tensor) {
    return tensor->in_hf.stack && tensor->in_hf.stack->form == STACKS_APART;
}

Path hf_slice_name(const Tensor *tensor, int slice) {
    const HfLayout *in_hf = &tensor->in_hf;
    if (slice == HF_WHOLE)
        return hf_name(tensor);
    const char *module = !in_hf->gated ? in_hf->stack->down
                         : slice % 2   ? in_hf->stack->up
                                       : in_hf->stack->gate;
    return path_format("%.*s.%d.%s.%s", (int)(strrchr(tensor->name, '.') - tensor->name),
                       tensor->name, in_hf->gated ? slice / 2 : slice, module,
                       tensor->is_bias ? "bias" : "weight");
}

static Path replaced(const char *name, const char *old, const char *new) {
    const char *at = old ? strstr(name, old) : NULL;
    return at ? path_format("%.*s%s%s", (int)(at - name), name, new, at + strlen(old))
              : path_format("%s", name);
}

Path hf_name_wrapped(const TensorTable *table, const char *name, HfWrapping wrapping) {
    if (wrapping == HF_WRAPPED_OLD)
        return path_format(TEXT_MODULE "%s", name);
    if (wrapping == HF_ALONE || !starts_with(name, table->prefix))
        return path_format("%s", name);
    return path_format("%s" TEXT_MODULE "%s", table->prefix, name + strlen(table->prefix));
}

Path hf_name_unwrapped(const TensorTable *table, const char *name) {
    return replaced(name, table->wrappable ? TEXT_MODULE : NULL, "");
}

Path hf_name_in_files(const TensorTable *table, const char *name) {
    return replaced(name, table->renamed.in_memory, table->renamed.in_files);
}

Path hf_name_in_memory(const TensorTable *table, const char *name) {
    Path plain =
        replaced(hf_name_unwrapped(table, name).text, "LayerNorm.gamma", "LayerNorm.weight");
    plain = replaced(plain.text, "LayerNorm.beta", "LayerNorm.bias");
    return replaced(plain.text, table->renamed.in_files, table->renamed.in_memory);
}

/* The rows that the first `parts` parts have in one turn. */
static int64_t turn_rows(const Tensor *tensor, int parts) {
    const Tensor *first = tensor - tensor->in_hf.part;
    int64_t rows = 0;
    for (int part = 0; part < parts; part++)
        rows += first[part].in_hf.run;
    return rows;
}

int64_t hf_rows(const Tensor *tensor, int slice) {
    const HfLayout *in_hf = &tensor->in_hf;
    if (slice != HF_WHOLE)
        return in_hf->run;
    if (in_hf->stack)
        return tensor->rows / tensor->stack;
    return tensor->rows / in_hf->run * turn_rows(tensor, in_hf->parts);
}

FileShape hf_shape(const Tensor *tensor, int slice) {
    const HfLayout *in_hf = &tensor->in_hf;
    int64_t rows = hf_rows(tensor, slice);
    FileShape shape = {0};
    if (in_hf->stack && slice == HF_WHOLE)
        shape.sizes[shape.count++] = tensor->stack;
    shape.sizes[shape.count++] = in_hf->transposed && tensor->is_matrix ? tensor->columns : rows;
    if (in_hf->depthwise)
        shape.sizes[shape.count++] = 1;
    if (tensor->is_matrix)
        shape.sizes[shape.count++] = in_hf->transposed ? rows : tensor->columns;
    return shape;
}

HfRun hf_run(const Tensor *tensor, int64_t row) {
    const HfLayout *in_hf = &tensor->in_hf;
    int64_t turn = row / in_hf->run, within = row % in_hf->run, left = in_hf->run - within;
    if (!in_hf->stack)
        return (HfRun){
            0, turn * turn_rows(tensor, in_hf->parts) + turn_rows(tensor, in_hf->part) + within, 1,
            left};
    if (!in_hf->gated)
        return (HfRun){turn, within, 1, left};
    return in_hf->transposed ? (HfRun){turn / 2, 2 * within + turn % 2, 2, left}
                             : (HfRun){turn / 2, turn % 2 * in_hf->run + within, 1, left};
}
