// Graphs that are built node by node, from what the library would otherwise queue.
#pragma once

#include <cstddef>

#include "device/cuda/runtime.h"

namespace halfbyte::cuda {

/// Within its scope, what this thread launches or copies on the stream goes into a graph instead.
class Recording {
 public:
  Recording(cudaGraph_t graph, Stream stream);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  /// This thread's recording of the stream, if there is one.
  static Recording* of(Stream stream);

  void add_kernel(const cudaLaunchConfig_t& config, const void* kernel, void** arguments);
  void add_copy(void* to, const void* from, std::size_t bytes);

 private:
  void append(cudaGraphNode_t node, bool is_kernel, bool dependent_launch);

  cudaGraph_t graph_;
  Stream stream_;
  cudaGraphNode_t last_ = nullptr;
  bool last_is_kernel_ = false;
};

}  // namespace halfbyte::cuda
