// Rewrites activations for the kernels that can only copy them. One block takes one token.
#include "cuda/linear/stage_input.cuh"
#include "cuda/ptx/griddepcontrol.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxSharedBytes = 96 * 1024;

struct Arguments {
  Input input;
  void* prepared;
  int columns;
  bool through_shared;  ///< Scatters into shared memory, so that the stores to global memory are whole
                        ///< vectors.
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    prepare_input_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 scattered[];
  const InputStager<T, kThreads> stager(arguments.input);
  T* prepared = static_cast<T*>(arguments.prepared) + std::int64_t{blockIdx.x} * arguments.columns;
  T* row = arguments.through_shared ? reinterpret_cast<T*>(scattered) : prepared;

  ptx::griddepcontrol_launch_dependents();
  stager.prefetch();
  ptx::griddepcontrol_wait();
  stager.clear_padding(row, arguments.columns);
  stager.synchronize();
  stager.stage(blockIdx.x, row);
  if (!arguments.through_shared) return;
  stager.synchronize();
  for (int i = threadIdx.x; i < arguments.columns / 8; i += kThreads)
    reinterpret_cast<uint4*>(prepared)[i] = scattered[i];
}

}  // namespace

void prepare_input(const Queue& queue, const Input& input, DType dtype, int columns, void* prepared) {
  const bool through_shared = input.input_columns != nullptr && columns * 2 <= kMaxSharedBytes;
  with_type(dtype, [&]<class T>() {
    launch<prepare_input_kernel<T>>(queue, {dim3(input.tokens), kThreads, through_shared ? columns * 2 : 0},
                                    Arguments{input, prepared, columns, through_shared});
  });
}

}  // namespace halfbyte::cuda
