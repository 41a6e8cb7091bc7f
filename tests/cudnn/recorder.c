/* The frontend looks cuDNN's functions up by name, and finds those of the program first. */
#include "tests/cudnn/recorder.h"

#include <assert.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <string.h>

enum { MAX_UID = 128, KEPT_PLANS = 8 };

typedef struct {
    BoundTensor of_uid[MAX_UID];
    double kept;
} Graph;

typedef struct {
    cudnnBackendDescriptor_t descriptor;
    Graph graph;
    int64_t workspace_bytes; /* as its engine's configuration tells them */
} Plan;

/* A graph's tensors are described one after another, and then its plan is made. */
static BoundTensor newest;
static Graph described = {.kept = 1};
static Plan plans[KEPT_PLANS];
static int plan_count;
static cudnnBackendDescriptor_t unfinished_plan;
static bool compiling = true;

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

/* The addresses for an execution, which are set just before it. */
static struct {
    int64_t count, uids[MAX_BOUND];
    char *addresses[MAX_BOUND], *workspace;
} pack;

static void (*observer)(const Execution *, void *);
static void *observer_context;

void recorder_watch(void (*observe)(const Execution *execution, void *context), void *context) {
    observer = observe;
    observer_context = context;
}

void recorder_set_compiling(bool on) {
    compiling = on;
}

static void note_plan(cudnnBackendDescriptor_t descriptor, cudnnBackendDescriptor_t engine_config) {
    Plan *plan = &plans[plan_count++ % KEPT_PLANS];
    *plan = (Plan){descriptor, described, 0};
    cudnnStatus_t status =
        REAL(cudnnBackendGetAttribute)(engine_config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE,
                                       CUDNN_TYPE_INT64, 1, NULL, &plan->workspace_bytes);
    assert(status == CUDNN_STATUS_SUCCESS);
    described.kept = 1;
    unfinished_plan = descriptor;
}

static int64_t bytes_of(cudnnDataType_t type) {
    return type == CUDNN_DATA_BFLOAT16 || type == CUDNN_DATA_HALF ? 2
           : type == CUDNN_DATA_INT64                             ? 8
                                                                  : 4;
}

static int64_t uid_of(cudnnBackendDescriptor_t tensor) {
    int64_t uid = 0;
    cudnnStatus_t status = REAL(cudnnBackendGetAttribute)(tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID,
                                                          CUDNN_TYPE_INT64, 1, NULL, &uid);
    assert(status == CUDNN_STATUS_SUCCESS);
    return uid;
}

static void note(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                 int64_t count, const void *values) {
    switch (name) {
    case CUDNN_ATTR_TENSOR_DATA_TYPE: /* the first attribute of a tensor */
        newest = (BoundTensor){.element_bytes = bytes_of(*(const cudnnDataType_t *)values)};
        return;
    case CUDNN_ATTR_TENSOR_DIMENSIONS:
    case CUDNN_ATTR_TENSOR_STRIDES:
        assert(count <= 4);
        memcpy(name == CUDNN_ATTR_TENSOR_STRIDES ? newest.strides : newest.sizes, values,
               (size_t)count * sizeof(int64_t));
        break;
    case CUDNN_ATTR_TENSOR_UNIQUE_ID: newest.uid = *(const int64_t *)values; break;
    case CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT: newest.alignment = *(const int64_t *)values; break;
    case CUDNN_ATTR_TENSOR_IS_BY_VALUE: newest.by_value = *(const bool *)values; break;
    case CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC:
        newest.offsets_uid = uid_of(*(const cudnnBackendDescriptor_t *)values);
        break;
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        note_plan(descriptor, *(const cudnnBackendDescriptor_t *)values);
        return;
    case CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY:
        described.kept = *(const double *)values;
        return;
    case CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS:
    case CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS:
        assert(count <= MAX_BOUND);
        pack.count = count;
        memcpy(name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS ? (void *)pack.uids : pack.addresses,
               values, (size_t)count * sizeof(int64_t));
        return;
    case CUDNN_ATTR_VARIANT_PACK_WORKSPACE: pack.workspace = *(char *const *)values; return;
    default: return;
    }
    assert(0 <= newest.uid && newest.uid < MAX_UID);
    described.of_uid[newest.uid] = newest;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void *arrayOfElements) {
    note(descriptor, attributeName, elementCount, arrayOfElements);
    return REAL(cudnnBackendSetAttribute)(descriptor, attributeName, attributeType, elementCount,
                                          arrayOfElements);
}

/* With no GPU there is no handle to ask. */
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *streamId) {
    (void)handle;
    *streamId = NULL;
    return CUDNN_STATUS_SUCCESS;
}

static const Plan *plan_of(cudnnBackendDescriptor_t descriptor) {
    int index = plan_count - 1; /* newest first, since a freed descriptor's address comes back */
    while (index > 0 && plans[index % KEPT_PLANS].descriptor != descriptor)
        index--;
    assert(plans[index % KEPT_PLANS].descriptor == descriptor);
    return &plans[index % KEPT_PLANS];
}

/* Finalizing a plan is what compiles it. */
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    bool is_plan = descriptor == unfinished_plan;
    unfinished_plan = NULL;
    return is_plan && !compiling ? CUDNN_STATUS_SUCCESS : REAL(cudnnBackendFinalize)(descriptor);
}

/* Each plan that is compiled shows that its configuration's figure can stand in for its own. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
    bool is_workspace = attributeName == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE;
    if (is_workspace && !compiling) {
        *(int64_t *)arrayOfElements = plan_of(descriptor)->workspace_bytes;
        return CUDNN_STATUS_SUCCESS;
    }
    cudnnStatus_t status =
        REAL(cudnnBackendGetAttribute)(descriptor, attributeName, attributeType,
                                       requestedElementCount, elementCount, arrayOfElements);
    assert(!is_workspace || *(int64_t *)arrayOfElements == plan_of(descriptor)->workspace_bytes);
    return status;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
    (void)handle, (void)variantPack;
    if (!observer)
        return CUDNN_STATUS_EXECUTION_FAILED;
    const Plan *plan = plan_of(executionPlan);
    Execution execution = {.count = (int)pack.count,
                           .workspace = pack.workspace,
                           .workspace_bytes = plan->workspace_bytes,
                           .kept = plan->graph.kept};
    for (int i = 0; i < execution.count; i++) {
        execution.tensors[i] = plan->graph.of_uid[pack.uids[i]];
        execution.tensors[i].address = pack.addresses[i];
    }
    observer(&execution, observer_context);
    return CUDNN_STATUS_SUCCESS;
}
