// Rewrites activations for the kernels that can only copy them. One block takes one token.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/cuda/weight_only/stage_input.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kMaxSharedBytes = 96 * 1024;

struct Arguments {
  Input input;
  void* prepared;
  int columns;
  bool through_shared;  ///< Scatters into shared memory, so that global stores are whole vectors.
};

template <class T, bool kNormed>
__global__ void __launch_bounds__(kStagingThreads, kNormed ? 4 : 3)
    prepare_input_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 scattered[];
  T* prepared = static_cast<T*>(arguments.prepared) + std::int64_t{blockIdx.x} * arguments.columns;

  ptx::griddepcontrol_launch_dependents();
  InputStager<T, kNormed, kNormed ? 2 : 7> stager(arguments.input);
  const auto stage_into = [&](T* row) {
    ptx::griddepcontrol_wait();
    clear_padding(arguments.input, row, arguments.columns);
    synchronize_staging();
    stager.stage(blockIdx.x, row);
  };
  if (!arguments.through_shared) return stage_into(prepared);

  stage_into(reinterpret_cast<T*>(scattered));
  synchronize_staging();
  for (int i = threadIdx.x; i < arguments.columns / 8; i += kStagingThreads)
    reinterpret_cast<uint4*>(prepared)[i] = scattered[i];
}

}  // namespace

void prepare_input(const Queue& queue, const Input& input, DType dtype, int columns, void* prepared) {
  const bool through_shared = input.order.low != nullptr && columns * 2 <= kMaxSharedBytes;
  const Grid grid{dim3(input.tokens), kStagingThreads, through_shared ? columns * 2 : 0};
  const Arguments arguments{input, prepared, columns, through_shared};
  with_type(dtype, [&]<class T>() {
    if (input.norm_weight != nullptr) return launch<prepare_input_kernel<T, true>>(queue, grid, arguments);
    launch<prepare_input_kernel<T, false>>(queue, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
