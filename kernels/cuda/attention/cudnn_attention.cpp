/* Otherwise the frontend refers to the driver's library, and the program could not start without
 * one. */
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#include <cudnn_frontend.h>

/* After the frontend, whose C++ streams have a member with the name of the macro fail(). */
#include "kernels/cuda/attention/cudnn_attention.h"

namespace fe = cudnn_frontend;
namespace modifiers = fe::graph::attn::score_modifiers;
using fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/* Where the frontend looks cuDNN's functions up: in the libraries that the program is linked to. */
void *fe::cudnn_dlhandle = RTLD_DEFAULT;

struct Cudnn {
    std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle{nullptr, cudnnDestroy};
    std::shared_ptr<fe::DeviceProperties> properties;
    CudnnTarget target = {};
};

struct CudnnPlan {
    cudnnHandle_t handle = nullptr;
    AttentionPass pass = PASS_FORWARD;
    AttentionSplit split = {};
    Graph graph;
};

namespace {

/* The frontend both returns errors and throws them. Here they are all thrown, and guarded() turns
 * them into a Status. */
void check(fe::error_t error) {
    if (error.is_bad())
        throw std::runtime_error(error.get_message());
}

void check(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS)
        throw std::runtime_error(cudnnGetErrorString(status));
}

template <typename Work>
Status guarded(const char *what, const Work &work) {
    try {
        work();
        return OK;
    } catch (const std::exception &error) {
        return fail(ERROR_DEVICE, "cuDNN %s: %s", what, error.what());
    }
}

/* Each tensor's ragged offsets follow the last of these, in the tensors' order. */
enum {
    TENSOR_SEED = TENSOR_COUNT,
    TENSOR_OFFSET,
    TENSOR_QUERY_LENGTHS,
    TENSOR_KEY_LENGTHS,
    TENSOR_RAGGED_OFFSETS,
};

int64_t uid_of(int tensor) {
    return tensor + 1;
}

Tensor add_integers(Graph &graph, int tensor, int64_t count,
                    fe::DataType_t type = fe::DataType_t::INT64) {
    return graph.tensor(fe::graph::Tensor_attributes()
                            .set_uid(uid_of(tensor))
                            .set_data_type(type)
                            .set_dim({count, 1, 1, 1})
                            .set_stride({1, 1, 1, 1})
                            .set_alignment(CUDNN_ALIGNMENT));
}

fe::DataType_t type_of(DType dtype) {
    return dtype == DTYPE_F32   ? fe::DataType_t::FLOAT
           : dtype == DTYPE_F16 ? fe::DataType_t::HALF
                                : fe::DataType_t::BFLOAT16;
}

void lay_out(Graph &graph, fe::graph::Tensor_attributes &attributes, const AttentionSplit *split,
             AttentionTensor tensor) {
    const TensorLayout layout = split_layout(split, tensor);
    attributes.set_uid(uid_of(tensor))
        .set_data_type(type_of(layout.dtype))
        .set_dim({std::begin(layout.sizes), std::end(layout.sizes)})
        .set_stride({std::begin(layout.strides), std::end(layout.strides)})
        .set_alignment(CUDNN_ALIGNMENT);
    if (split_offsets(split, tensor))
        attributes.set_ragged_offset(
            add_integers(graph, TENSOR_RAGGED_OFFSETS + tensor, layout.sizes[0] + 1));
}

/* Key j is within the left bound W of query i where j + W > i. */
std::optional<int64_t> left_bound_of(const AttentionShape &shape) {
    if (shape.window > 0 && shape.window < split_sequence_length(&shape))
        return shape.window;
    return std::nullopt;
}

/* Whole tiles of a query's keys may be hidden, so this is finite, and the running maximum with it.
 * As a power of two it scales exactly, and so cancels that maximum under any rounding. */
constexpr float HIDDEN_SCORE = -0x1p100f;

/* A key is seen by the queries before its document's end. Comparing keys with each query's start
 * would be the same mask, but the backward engine of sm_8x and sm_120 takes only two vectors with
 * a value for each query, and needs both itself. */
Tensor hide_earlier_documents(Graph &graph, const Tensor &scores, const Tensor &ends) {
    using Step = fe::graph::Pointwise_attributes;
    const Tensor queries =
        graph.pointwise(scores, Step()
                                    .set_mode(fe::PointwiseMode_t::GEN_INDEX)
                                    .set_axis(2)
                                    .set_compute_data_type(fe::DataType_t::INT32));
    queries->set_data_type(fe::DataType_t::INT32);
    const Tensor inside = graph.pointwise(queries, ends,
                                          Step()
                                              .set_mode(fe::PointwiseMode_t::CMP_LT)
                                              .set_compute_data_type(fe::DataType_t::BOOLEAN));
    inside->set_data_type(fe::DataType_t::BOOLEAN);
    const Tensor hidden = std::make_shared<fe::graph::Tensor_attributes>(HIDDEN_SCORE);
    return graph.pointwise(scores, hidden, inside,
                           Step().set_mode(fe::PointwiseMode_t::BINARY_SELECT));
}

Tensor add_document_ends(Graph &graph, const AttentionSplit *split) {
    if (cudnnGetVersion() < 90900)
        throw std::runtime_error("--document-mask needs cuDNN 9.9 or later");
    fe::graph::Tensor_attributes attributes;
    lay_out(graph, attributes, split, TENSOR_ENDS);
    return graph.tensor(attributes.set_data_type(fe::DataType_t::INT32));
}

/* c · tanh(s / c), and its backward pass. The frontend's own ends in a node that sm_8x and sm_120
 * do not take. */
struct SoftCap {
    float cap;
    Tensor tangent; /* which forward() leaves for backward() */

    static Tensor apply(Graph &graph, fe::PointwiseMode_t mode, const Tensor &a, const Tensor &b) {
        return graph.pointwise(a, b, fe::graph::Pointwise_attributes().set_mode(mode));
    }

    static Tensor times(Graph &graph, const Tensor &x, float factor) {
        return apply(graph, fe::PointwiseMode_t::MUL, x,
                     std::make_shared<fe::graph::Tensor_attributes>(factor));
    }

    Tensor forward(Graph &graph, const Tensor &scores) {
        tangent = graph.pointwise(
            times(graph, scores, 1 / cap),
            fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::TANH_FWD));
        return times(graph, tangent, cap);
    }

    Tensor backward(Graph &graph, const Tensor &d_scores) const {
        const Tensor once = apply(graph, fe::PointwiseMode_t::MUL, d_scores, tangent);
        return apply(graph, fe::PointwiseMode_t::SUB, d_scores,
                     apply(graph, fe::PointwiseMode_t::MUL, once, tangent));
    }
};

/* Of the queries and of the keys; null unless the split is ragged. */
template <typename Options>
std::pair<Tensor, Tensor> add_lengths(Options &options, Graph &graph, const AttentionSplit *split) {
    const int64_t slots = split->piece.batch * split->slots;
    if (slots == 0)
        return {};
    const Tensor queries = add_integers(graph, TENSOR_QUERY_LENGTHS, slots, fe::DataType_t::INT32);
    const Tensor keys = add_integers(graph, TENSOR_KEY_LENGTHS, slots, fe::DataType_t::INT32);
    options.set_seq_len_q(queries).set_seq_len_kv(keys);
    return {queries, keys};
}

bool masks_documents(const AttentionShape &shape) {
    return pass_takes(&shape, PASS_FORWARD, TENSOR_ENDS);
}

/* The frontend takes no mask beside a modifier, so this one ends with the nodes that the padding of
 * ragged sequences, the causal mask and the window would have added. */
template <typename Options>
void modify_scores(Options &options, Graph &graph, const AttentionSplit *split) {
    const AttentionShape shape = split->whole;
    const Tensor ends = masks_documents(shape) ? add_document_ends(graph, split) : nullptr;
    const auto cap = std::make_shared<SoftCap>(SoftCap{shape.soft_cap, nullptr});
    const auto lengths = add_lengths(options, graph, split);
    const int64_t length = split_sequence_length(&shape);
    options.set_score_mod([=](const std::shared_ptr<Graph> &inner, Tensor scores) {
        if (shape.soft_cap > 0)
            scores = cap->forward(*inner, scores);
        if (ends)
            scores = hide_earlier_documents(*inner, scores, ends);
        if (lengths.first)
            scores = modifiers::padding_mask(inner, scores, lengths.second, lengths.first);
        if (shape.mask != ATTENTION_CAUSAL)
            return scores;
        return modifiers::sliding_window_mask(inner, scores, fe::DiagonalAlignment_t::TOP_LEFT,
                                              left_bound_of(shape), 0, length, length, nullptr,
                                              nullptr);
    });
    if constexpr (std::is_same_v<Options, fe::graph::SDPA_backward_attributes>)
        if (shape.soft_cap > 0)
            options.set_score_mod_bprop([=](const std::shared_ptr<Graph> &inner, const Tensor &d) {
                return cap->backward(*inner, d);
            });
}

bool has_modifier(const AttentionShape &shape) {
    return masks_documents(shape) || shape.soft_cap > 0;
}

/* What the two passes share. */
template <typename Options>
Options options_for(Graph &graph, const AttentionSplit *split, int sm_version) {
    const AttentionShape &shape = split->whole;
    Options options;
    options.set_attn_scale((float)shape.scale);
    if (has_modifier(shape)) {
        modify_scores(options, graph, split);
    } else {
        if (add_lengths(options, graph, split).first)
            options.set_padding_mask(true);
        options.set_causal_mask(shape.mask == ATTENTION_CAUSAL);
        if (const auto bound = left_bound_of(shape))
            options.set_diagonal_band_left_bound((int)*bound);
    }
    if (shape.dropout > 0)
        options.set_dropout(cudnn_dropout_rate(sm_version, shape.dropout),
                            add_integers(graph, TENSOR_SEED, 1),
                            add_integers(graph, TENSOR_OFFSET, 1));
    return options;
}

void add_attention(Graph &graph, const AttentionSplit *split, AttentionPass pass,
                   bool deterministic, int sm_version) {
    auto input = [&](AttentionTensor tensor) {
        fe::graph::Tensor_attributes attributes;
        lay_out(graph, attributes, split, tensor);
        return graph.tensor(attributes);
    };
    auto output = [&](const Tensor &result, AttentionTensor tensor) {
        lay_out(graph, result->set_output(true), split, tensor);
    };
    const Tensor q = input(TENSOR_Q), k = input(TENSOR_K), v = input(TENSOR_V);
    if (pass == PASS_FORWARD) {
        auto options = options_for<fe::graph::SDPA_attributes>(graph, split, sm_version);
        options.set_generate_stats(true);
        const auto [out, log_sum_exp] = graph.sdpa(q, k, v, options);
        output(out, TENSOR_OUT);
        output(log_sum_exp, TENSOR_LOG_SUM_EXP);
        return;
    }
    auto options = options_for<fe::graph::SDPA_backward_attributes>(graph, split, sm_version);
    options.set_deterministic_algorithm(deterministic);
    if (split->slots > 0) {
        const int64_t tokens = ragged_token_bound(&split->piece);
        options.set_max_total_seq_len_q(tokens).set_max_total_seq_len_kv(tokens);
    }
    const auto [d_q, d_k, d_v] = graph.sdpa_backward(
        q, k, v, input(TENSOR_OUT), input(TENSOR_D_OUT), input(TENSOR_LOG_SUM_EXP), options);
    output(d_q, TENSOR_D_Q);
    output(d_k, TENSOR_D_K);
    output(d_v, TENSOR_D_V);
}

/* The architecture that the frontend is told of; cuDNN itself goes by the device. For deterministic
 * gradients on sm_100 the frontend picks an engine itself, whose kernel does not compile with a
 * score modifier. Told of an older GPU it asks cuDNN's heuristics, which offer one that does. That
 * one draws other dropout masks than the forward pass, so with dropout the frontend's refusal
 * stays.
 */
int frontend_sm_version(int sm_version, const AttentionShape &shape, AttentionPass pass,
                        bool deterministic) {
    const bool avoids_own_choice = sm_version / 10 == 10 && pass == PASS_BACKWARD &&
                                   deterministic && has_modifier(shape) && shape.dropout == 0;
    return avoids_own_choice ? 80 : sm_version;
}

/* As Graph::build_plans(), which does not say why none could be built. */
void build_first_plan(Graph &graph) {
    std::string reasons;
    for (int64_t index = 0; index < graph.get_execution_plan_count(); index++) {
        fe::error_t error = graph.build_plan_at_index(index);
        if (error.is_good())
            return;
        reasons += error.get_message() + "\n";
    }
    throw std::runtime_error(reasons);
}

} // namespace

int cudnn_version(void) {
    return (int)cudnnGetVersion();
}

Status cudnn_open(const CudnnTarget *target, Cudnn **cudnn) {
    return guarded("cannot start", [&] {
        auto made = std::make_unique<Cudnn>();
        made->target = *target;
        made->target.description = nullptr;
        if (target->description) {
            made->properties = std::make_shared<fe::DeviceProperties>();
            check(made->properties->deserialize(
                {target->description, target->description + strlen(target->description) + 1}));
        } else {
            cudnnHandle_t handle = nullptr;
            check(cudnnCreate(&handle));
            made->handle.reset(handle);
            check(cudnnSetStream(handle, target->stream));
        }
        *cudnn = made.release();
    });
}

const CudnnTarget *cudnn_target(const Cudnn *cudnn) {
    return &cudnn->target;
}

void cudnn_close(Cudnn *cudnn) {
    delete cudnn;
}

Status cudnn_plan_create(Cudnn *cudnn, const AttentionSplit *split, AttentionPass pass,
                         bool deterministic, CudnnPlan **plan, int64_t *workspace_bytes) {
    return guarded("refuses the shape", [&] {
        /* For these the frontend adds copies of its own, which fail where two CUDA runtimes are
         * installed, and shifts the workspace off its alignment. */
        const size_t version = cudnnGetVersion();
        if (version < 90600 ||
            (version <= 91500 && split_sequence_length(&split->whole) % 128 != 0))
            throw std::runtime_error(
                "it needs cuDNN 9.6, and 9.16 unless the length is a multiple of 128");
        auto made = std::make_unique<CudnnPlan>();
        made->handle = cudnn->handle.get();
        made->pass = pass;
        made->split = *split;
        Graph &graph = made->graph;
        const int sm_version = cudnn->target.sm_version;
        graph.set_io_data_type(type_of(split->whole.dtype))
            .set_intermediate_data_type(fe::DataType_t::FLOAT)
            .set_compute_data_type(fe::DataType_t::FLOAT)
            .set_sm_version(frontend_sm_version(sm_version, split->whole, pass, deterministic))
            .set_device_properties(cudnn->properties);
        add_attention(graph, split, pass, deterministic, sm_version);
        check(graph.validate());
        check(graph.build_operation_graph(made->handle));
        check(graph.create_execution_plans({fe::HeurMode_t::A}));
        if (deterministic)
            graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
        check(graph.check_support());
        build_first_plan(graph);
        check(graph.get_workspace_size(*workspace_bytes));
        *plan = made.release();
    });
}

void cudnn_plan_destroy(CudnnPlan *plan) {
    delete plan;
}

Status cudnn_plan_run(CudnnPlan *plan, void *const addresses[TENSOR_COUNT], CudnnRandom random,
                      const RaggedScratch *ragged, void *workspace) {
    return guarded("attention failed", [&] {
        std::unordered_map<int64_t, void *> bound;
        for (int tensor = 0; tensor < TENSOR_COUNT; tensor++) {
            if (pass_takes(&plan->split.whole, plan->pass, tensor))
                bound[uid_of(tensor)] = addresses[tensor];
            if (ragged->offsets[tensor])
                bound[uid_of(TENSOR_RAGGED_OFFSETS + tensor)] = ragged->offsets[tensor];
        }
        if (plan->split.slots > 0) {
            bound[uid_of(TENSOR_QUERY_LENGTHS)] = ragged->lengths;
            bound[uid_of(TENSOR_KEY_LENGTHS)] = ragged->lengths;
        }
        if (plan->split.whole.dropout > 0) {
            bound[uid_of(TENSOR_SEED)] = random.seed;
            bound[uid_of(TENSOR_OFFSET)] = random.offset;
        }
        check(plan->graph.execute(plan->handle, bound, workspace));
    });
}
