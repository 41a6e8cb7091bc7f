/* Capturing, instantiating and launching graphs. An executable graph takes some of the GPU's
 * memory for each node. */
#include "tests/sim/core/capture.h"
#include "tests/sim/core/counters.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/runtime/runtime.h"

/* A destroyed one is kept, with no graph, so that a later use is refused. */
typedef struct CUgraphExec_st {
    SimGraph *graph;
    SimPoint last_end;
    SimClock last_clock;
    struct CUgraphExec_st *next;
} Executable;

static Executable *executables;

#define REQUIRE_EXECUTABLE(executable)                                                             \
    if (!(executable) || !(executable)->graph)                                                     \
    return sim_runtime_refuse(cudaErrorInvalidValue, "%s: no such graph", __func__)

static int64_t bytes_of(const SimGraph *graph) {
    return sim_graph_nodes(graph) * sim_settings.graph_node_bytes;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    SIM_RUNTIME_CALL();
    SIM_RUNTIME_STREAM(queue, stream);
    return sim_runtime_result(sim_capture_begin(queue, mode));
}

/* A planted failure spoils the capture, which still ends. */
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    SIM_ENTER();
    SIM_RUNTIME_STREAM(queue, stream);
    cudaError_t obstacle = sim_runtime_obstacle(__func__);
    if (obstacle)
        sim_capture_refuse(obstacle, __func__, "the capture is lost");
    cudaError_t error = sim_capture_end(queue, pGraph);
    return sim_runtime_result(obstacle ? obstacle : error);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    SIM_ENTER();
    if (!graph)
        return sim_runtime_refuse(cudaErrorInvalidValue, "%s: no such graph", __func__);
    sim_graph_release(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
    SIM_RUNTIME_CALL();
    if (!graph)
        return sim_runtime_refuse(cudaErrorInvalidValue, "%s: no such graph", __func__);
    if (flags)
        sim_fatal("%s: flags are not modelled", __func__);
    sim_graph_hold(graph);
    *pGraphExec = sim_allocate(sizeof(Executable));
    **pGraphExec = (Executable){.graph = graph, .next = executables};
    executables = *pGraphExec;
    sim_counters.graphs++;
    sim_counters.graph_bytes += bytes_of(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream) {
    SIM_RUNTIME_CALL();
    SIM_RUNTIME_STREAM(queue, stream);
    REQUIRE_EXECUTABLE(graphExec);
    return cudaSuccess;
}

/* A launch also follows the graph's last one, on whichever stream that was. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    SIM_RUNTIME_CALL();
    SIM_RUNTIME_STREAM(queue, stream);
    REQUIRE_EXECUTABLE(graphExec);
    if (queue->capturing)
        return sim_runtime_result(sim_capture_refuse(cudaErrorStreamCaptureUnsupported, __func__,
                                                     "the stream is capturing"));
    if (graphExec->last_end.stream && graphExec->last_end.stream != queue)
        sim_stream_wait(queue, graphExec->last_end, &graphExec->last_clock);
    sim_graph_launch(graphExec->graph, queue);
    graphExec->last_end = sim_stream_end(queue);
    graphExec->last_clock = queue->clock;
    sim_counters.graph_launches++;
    return cudaSuccess;
}

/* Launches that are already queued still run. */
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    SIM_ENTER();
    REQUIRE_EXECUTABLE(graphExec);
    sim_counters.graph_bytes -= bytes_of(graphExec->graph);
    sim_graph_release(graphExec->graph);
    graphExec->graph = NULL;
    return cudaSuccess;
}
