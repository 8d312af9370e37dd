// libmoe_cudnn.so: attention as graphs of cuDNN's front end.
#include "plugin.h"

#include <cudnn_frontend.h>

#include <memory>
#include <string>
#include <unordered_map>

namespace {

namespace fe = cudnn_frontend;
using Attributes = fe::graph::Tensor_attributes;

struct Graph {
  fe::graph::Graph graph;
  std::vector<int> tensors;  // Those that it has.

  // Without a capability it is for the current device.
  explicit Graph(const moe_cudnn_spec &spec, int capability = 0) : spec_(spec) {
    if (capability) graph.set_sm_version(capability);
    graph.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    spec.is_backward ? declare_backward() : declare_forward();
  }

  // Without a handle, the graph must have been told of a device.
  fe::error_t build(cudnnHandle_t handle, int64_t &workspace_bytes) {
    fe::error_t status = graph.validate();
    if (status.is_good()) status = handle ? graph.build_operation_graph(handle) : graph.build_operation_graph();
    if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
    if (status.is_good() && spec_.is_deterministic)
      graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    if (status.is_good()) status = graph.check_support();
    if (status.is_good()) status = graph.build_plans();
    return status.is_good() ? graph.get_workspace_size(workspace_bytes) : status;
  }

  static int64_t uid(int tensor) { return tensor + 1; }

 private:
  void declare_forward() {
    auto options = common_options<fe::graph::SDPA_attributes>().set_generate_stats(true);
    if (spec_.has_sinks) options.set_sink_token(input(MOE_CUDNN_SINKS));
    auto [out, logsumexp] = graph.sdpa(input(MOE_CUDNN_Q), input(MOE_CUDNN_K), input(MOE_CUDNN_V), options);
    describe(out->set_output(true), MOE_CUDNN_OUT);
    describe(logsumexp->set_output(true), MOE_CUDNN_LOGSUMEXP);
  }

  void declare_backward() {
    auto options = common_options<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(spec_.is_deterministic);
    auto [grad_q, grad_k, grad_v] =
        graph.sdpa_backward(input(MOE_CUDNN_Q), input(MOE_CUDNN_K), input(MOE_CUDNN_V), input(MOE_CUDNN_OUT),
                            input(MOE_CUDNN_GRAD_OUT), input(MOE_CUDNN_LOGSUMEXP), options);
    describe(grad_q->set_output(true), MOE_CUDNN_GRAD_Q);
    describe(grad_k->set_output(true), MOE_CUDNN_GRAD_K);
    describe(grad_v->set_output(true), MOE_CUDNN_GRAD_V);
  }

  // Our diagonal ends at the bottom right. For a square that is also the top-left one, which more engines take.
  template <class Options>
  Options common_options() const {
    Options options;
    options.set_attn_scale(spec_.scale);
    if (!spec_.causal) return options;
    options.set_diagonal_band_right_bound(0);
    options.set_diagonal_alignment(spec_.queries == spec_.keys ? fe::DiagonalAlignment_t::TOP_LEFT
                                                               : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    if (spec_.window) options.set_diagonal_band_left_bound(spec_.window);
    return options;
  }

  std::shared_ptr<Attributes> input(int tensor) {
    Attributes attributes;
    describe(attributes, tensor);
    return graph.tensor(attributes);
  }

  void describe(Attributes &attributes, int tensor) {
    tensors.push_back(tensor);
    attributes.set_uid(uid(tensor));
    if (tensor >= MOE_CUDNN_LOGSUMEXP) {
      int64_t batch = tensor == MOE_CUDNN_SINKS ? 1 : spec_.batch, rows = tensor == MOE_CUDNN_SINKS ? 1 : spec_.queries;
      attributes.set_dim({batch, spec_.heads, rows, 1}).set_stride({spec_.heads * rows, rows, 1, 1});
      attributes.set_data_type(fe::DataType_t::FLOAT);
      return;
    }
    int like = tensor % MOE_CUDNN_GRAD_Q;  // A gradient has the shape of its tensor.
    bool has_keys = like == MOE_CUDNN_K || like == MOE_CUDNN_V;
    const int64_t *strides = spec_.strides[tensor];
    attributes.set_dim({spec_.batch, has_keys ? spec_.kv_heads : spec_.heads, has_keys ? spec_.keys : spec_.queries,
                        like <= MOE_CUDNN_K ? spec_.head_dim : spec_.value_dim});
    attributes.set_stride({strides[0], strides[1], strides[2], 1}).set_data_type(fe::DataType_t::BFLOAT16);
  }

  moe_cudnn_spec spec_;
};

// The front end reports some failures by a status and others by an exception.
template <class Work>
const char *failure_of(Work work) {
  static char message[400];
  try {
    fe::error_t status = work();
    if (status.is_good()) return nullptr;
    snprintf(message, sizeof message, "%s", status.get_message().c_str());
  } catch (const std::exception &exception) {
    snprintf(message, sizeof message, "%s", exception.what());
  }
  return message;
}

int64_t library_version() { return cudnnGetVersion(); }

const char *open_handle(void *stream, void **handle) {
  cudnnHandle_t made = nullptr;
  cudnnStatus_t status = cudnnCreate(&made);
  if (status != CUDNN_STATUS_SUCCESS) return cudnnGetErrorString(status);
  status = cudnnSetStream(made, static_cast<cudaStream_t>(stream));
  if (status != CUDNN_STATUS_SUCCESS) return cudnnDestroy(made), cudnnGetErrorString(status);
  *handle = made;
  return nullptr;
}

const char *validate(const moe_cudnn_spec *spec, int capability) {
  return failure_of([&] { return Graph(*spec, capability).graph.validate(); });
}

const char *build(void *handle, const moe_cudnn_spec *spec, void **graph, int64_t *workspace_bytes) {
  return failure_of([&] {
    auto made = std::make_unique<Graph>(*spec);
    fe::error_t status = made->build(static_cast<cudnnHandle_t>(handle), *workspace_bytes);
    if (status.is_good()) *graph = made.release();
    return status;
  });
}

const char *build_for(const char *device, int capability, const moe_cudnn_spec *spec, int64_t *workspace_bytes) {
  return failure_of([&] {
    auto properties = std::make_shared<fe::DeviceProperties>();
    fe::error_t status = properties->deserialize({device, device + strlen(device) + 1});
    if (status.is_bad()) return status;
    Graph made(*spec, capability);
    made.graph.set_device_properties(properties);
    return made.build(nullptr, *workspace_bytes);
  });
}

const char *execute(void *handle, void *graph, void *const tensors[MOE_CUDNN_TENSORS], void *workspace) {
  return failure_of([&] {
    const Graph &built = *static_cast<Graph *>(graph);
    std::unordered_map<int64_t, void *> pointers;
    for (int tensor : built.tensors) pointers[Graph::uid(tensor)] = tensors[tensor];
    return built.graph.execute(static_cast<cudnnHandle_t>(handle), pointers, workspace);
  });
}

void destroy(void *graph) { delete static_cast<Graph *>(graph); }

}  // namespace

const moe_cudnn_plugin *moe_cudnn_entry(int version) {
  static const moe_cudnn_plugin plugin = {library_version, open_handle, validate, build, build_for, execute, destroy};
  return version == MOE_CUDNN_PLUGIN_VERSION ? &plugin : nullptr;
}
