#include "device/cuda/graph.h"

#include <span>

namespace halfbyte::cuda {
namespace {

thread_local Recording* current = nullptr;

}  // namespace

Recording::Recording(cudaGraph_t graph, Stream stream) : graph_(graph), stream_(stream) { current = this; }
Recording::~Recording() { current = nullptr; }

Recording* Recording::of(Stream stream) {
  return current != nullptr && current->stream_.handle == stream.handle ? current : nullptr;
}

void Recording::add_kernel(const cudaLaunchConfig_t& config, const void* kernel, void** arguments) {
  const cudaKernelNodeParams parameters{const_cast<void*>(kernel), config.gridDim, config.blockDim,
                                        static_cast<unsigned>(config.dynamicSmemBytes), arguments};
  cudaGraphNode_t node = nullptr;
  check_cuda(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters), "recording a kernel");
  bool dependent_launch = false;
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      dependent_launch = true;  // In a graph it belongs to the edge.
    } else {
      check_cuda(cudaGraphKernelNodeSetAttribute(node, attribute.id, &attribute.val), "recording a kernel");
    }
  }
  append(node, /*is_kernel=*/true, dependent_launch);
}

void Recording::add_copy(void* to, const void* from, std::size_t bytes) {
  cudaGraphNode_t node = nullptr;
  check_cuda(cudaGraphAddMemcpyNode1D(&node, graph_, nullptr, 0, to, from, bytes, cudaMemcpyDefault),
             "recording a copy");
  append(node, /*is_kernel=*/false, /*dependent_launch=*/false);
}

void Recording::append(cudaGraphNode_t node, bool is_kernel, bool dependent_launch) {
  cudaGraphEdgeData edge{};
  if (dependent_launch && last_is_kernel_) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#if CUDART_VERSION < 13000
  constexpr auto kAddDependencies = cudaGraphAddDependencies_v2;
#else
  constexpr auto kAddDependencies = cudaGraphAddDependencies;
#endif
  if (last_ != nullptr) check_cuda(kAddDependencies(graph_, &last_, &node, &edge, 1), "recording a graph");
  last_ = node;
  last_is_kernel_ = is_kernel;
}

}  // namespace halfbyte::cuda
