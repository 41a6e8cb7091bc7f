#include "kernels/cpu/onednn.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

/* Padded groups have up to 64 shapes, and examples about 16 for each of a few dozen lengths. oneDNN
 * keeps this many primitives itself. Generation asks for a new one with every token, so the oldest
 * entries make way. */
enum { CACHED_GEMMS = 1024 };

typedef dnnl_memory_desc_t Layout;

/* oneDNN 3 turned memory descriptors into handles and dropped operation descriptors. */
#if DNNL_VERSION_MAJOR >= 3
#define LAYOUT_POINTER(layout) (layout)
#define layout_create dnnl_memory_desc_create_with_strides
#define layout_destroy(layout) dnnl_memory_desc_destroy(layout)
#define append_sum(post_ops) dnnl_post_ops_append_sum(post_ops, 1.0f, 0, dnnl_data_type_undef)
#else
#define LAYOUT_POINTER(layout) (&(layout))
#define layout_create dnnl_memory_desc_init_by_strides
#define layout_destroy(layout) (void)(layout)
#define append_sum(post_ops) dnnl_post_ops_append_sum(post_ops, 1.0f)
#endif

typedef struct {
    int64_t values[11];
} Key;

typedef struct {
    Key key;
    dnnl_primitive_t primitive; /* NULL if refused */
    dnnl_memory_t operands[3];  /* a, b, c */
} Gemm;

struct OneDnn {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    int64_t created;
    Gemm gemms[CACHED_GEMMS];
};

static Status check(dnnl_status_t result) {
    return result == dnnl_success ? OK : fail(ERROR_DEVICE, "oneDNN: %s", dnnl_status2str(result));
}

static void gemm_clear(Gemm *gemm) {
    for (int i = 0; i < 3; i++)
        dnnl_memory_destroy(gemm->operands[i]);
    dnnl_primitive_destroy(gemm->primitive);
    *gemm = (Gemm){0};
}

/* An instruction set's value holds the bits of those that it includes. */
static bool includes(dnnl_cpu_isa_t set, dnnl_cpu_isa_t other) {
    return ((unsigned)set & (unsigned)other) == (unsigned)other;
}

/* oneDNN takes a limit once, before its first use, so what counts is whether the limit holds. */
static Status limit_instructions(CpuIsa limit) {
    static const struct {
        dnnl_cpu_isa_t last, first_beyond;
    } classes[CPU_ISA_ALL] = {
        [CPU_ISA_BASELINE] = {dnnl_cpu_isa_sse41, dnnl_cpu_isa_avx},
        [CPU_ISA_AVX2] = {dnnl_cpu_isa_avx2, dnnl_cpu_isa_avx512_core},
        [CPU_ISA_AVX512] = {dnnl_cpu_isa_avx512_core_vnni, dnnl_cpu_isa_avx512_core_bf16},
        [CPU_ISA_AVX512_BF16] = {dnnl_cpu_isa_avx512_core_bf16, dnnl_cpu_isa_avx512_core_amx},
    };
    if (limit == CPU_ISA_ALL)
        return OK;
    (void)dnnl_set_max_cpu_isa(classes[limit].last);
    if (includes(dnnl_get_effective_cpu_isa(), classes[limit].first_beyond))
        return fail(ERROR_DEVICE, "this build of oneDNN cannot be held to TESSERA_MAX_CPU_ISA");
    return OK;
}

Status onednn_open(CpuIsa limit, OneDnn **library) {
    OneDnn *opened = *library = NEW(OneDnn, 1);
    TRY(limit_instructions(limit));
    TRY(check(dnnl_engine_create(&opened->engine, dnnl_cpu, 0)));
    return check(dnnl_stream_create(&opened->stream, opened->engine, dnnl_stream_default_flags));
}

void onednn_close(OneDnn *library) {
    if (!library)
        return;
    for (int i = 0; i < CACHED_GEMMS; i++)
        gemm_clear(&library->gemms[i]);
    dnnl_stream_destroy(library->stream);
    dnnl_engine_destroy(library->engine);
    free(library);
}

void onednn_version(char *text, size_t size) {
    const dnnl_version_t *version = dnnl_version();
    snprintf(text, size, "oneDNN %d.%d.%d", version->major, version->minor, version->patch);
}

bool onednn_has_bf16(void) {
    return includes(dnnl_get_effective_cpu_isa(), dnnl_cpu_isa_avx512_core_bf16);
}

bool onednn_has_amx(void) {
    return includes(dnnl_get_effective_cpu_isa(), dnnl_cpu_isa_avx512_core_amx);
}

static dnnl_status_t describe(Layout *layout, DType dtype, int64_t rows, int64_t columns,
                              int64_t stride, bool transposed) {
    dnnl_dims_t sizes = {rows, columns};
    dnnl_dims_t strides = {transposed ? 1 : stride, transposed ? stride : 1};
    return layout_create(layout, 2, sizes, dtype == DTYPE_F32 ? dnnl_f32 : dnnl_bf16, strides);
}

static dnnl_status_t choose(OneDnn *library, Layout layouts[3], dnnl_primitive_attr_t attributes,
                            dnnl_primitive_desc_t *choice) {
#if DNNL_VERSION_MAJOR >= 3
    return dnnl_matmul_primitive_desc_create(choice, library->engine, layouts[0], layouts[1], NULL,
                                             layouts[2], attributes);
#else
    dnnl_matmul_desc_t operation;
    dnnl_status_t result =
        dnnl_matmul_desc_init(&operation, &layouts[0], &layouts[1], NULL, &layouts[2]);
    if (result != dnnl_success)
        return result;
    return dnnl_primitive_desc_create(choice, &operation, attributes, library->engine, NULL);
#endif
}

static Status gemm_create(OneDnn *library, const Matmul *op, Gemm *gemm) {
    Status status = OK;
    Layout layouts[3] = {0};
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_post_ops_t post_ops = NULL;
    dnnl_primitive_desc_t choice = NULL;
    const char *implementation = "";

    TRY_OR_DONE(
        check(describe(&layouts[0], op->a.dtype, op->m, op->k, op->a.stride, op->a.transposed)));
    TRY_OR_DONE(
        check(describe(&layouts[1], op->b.dtype, op->k, op->n, op->b.stride, op->b.transposed)));
    TRY_OR_DONE(check(describe(&layouts[2], op->c_dtype, op->m, op->n, op->c_stride, false)));
    TRY_OR_DONE(check(dnnl_primitive_attr_create(&attributes)));
    if (op->accumulate) {
        TRY_OR_DONE(check(dnnl_post_ops_create(&post_ops)));
        TRY_OR_DONE(check(append_sum(post_ops)));
        TRY_OR_DONE(check(dnnl_primitive_attr_set_post_ops(attributes, post_ops)));
    }
    dnnl_status_t result = choose(library, layouts, attributes, &choice);
    if (result == dnnl_unimplemented)
        goto done;
    TRY_OR_DONE(check(result));
    dnnl_primitive_desc_query(choice, dnnl_query_impl_info_str, 0, (void *)&implementation);
    if (strncmp(implementation, "ref", 3) == 0)
        goto done;
    TRY_OR_DONE(check(dnnl_primitive_create(&gemm->primitive, choice)));
    for (int i = 0; i < 3; i++)
        TRY_OR_DONE(check(dnnl_memory_create(&gemm->operands[i], LAYOUT_POINTER(layouts[i]),
                                             library->engine, DNNL_MEMORY_NONE)));
done:
    dnnl_primitive_desc_destroy(choice);
    dnnl_post_ops_destroy(post_ops);
    dnnl_primitive_attr_destroy(attributes);
    for (int i = 0; i < 3; i++)
        layout_destroy(layouts[i]);
    return status;
}

static Status gemm_find(OneDnn *library, const Matmul *op, Gemm **gemm) {
    Key key = {{op->m, op->n, op->k, op->a.stride, op->b.stride, op->c_stride, op->a.dtype,
                op->c_dtype, op->a.transposed, op->b.transposed, op->accumulate}};
    for (int64_t i = 0; i < min64(library->created, CACHED_GEMMS); i++) {
        *gemm = &library->gemms[i];
        if (memcmp(&(*gemm)->key, &key, sizeof key) == 0)
            return OK;
    }
    *gemm = &library->gemms[library->created++ % CACHED_GEMMS];
    gemm_clear(*gemm);
    TRY(gemm_create(library, op, *gemm));
    (*gemm)->key = key;
    return OK;
}

Status onednn_matmul(OneDnn *library, const Matmul *op, bool *ran) {
    /* With a dimension of 1 the strides no longer tell oneDNN which way a matrix lies. */
    *ran = op->m > 1 && op->n > 1 && op->k > 1;
    if (!*ran)
        return OK;
    Gemm *gemm;
    TRY(gemm_find(library, op, &gemm));
    *ran = gemm->primitive != NULL;
    if (!*ran)
        return OK;
    void *data[3] = {(void *)op->a.data, (void *)op->b.data, op->c};
    for (int i = 0; i < 3; i++)
        TRY(check(dnnl_memory_set_data_handle(gemm->operands[i], data[i])));
    dnnl_exec_arg_t arguments[3] = {{DNNL_ARG_SRC, gemm->operands[0]},
                                    {DNNL_ARG_WEIGHTS, gemm->operands[1]},
                                    {DNNL_ARG_DST, gemm->operands[2]}};
    TRY(check(dnnl_primitive_execute(gemm->primitive, library->stream, 3, arguments)));
    return check(dnnl_stream_wait(library->stream));
}
