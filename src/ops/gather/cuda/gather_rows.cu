#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gather/gather.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 512;

struct Arguments {
  const void* table;
  const std::int32_t* indices;
  void* out;
  std::int64_t row_bytes;
};

/// One block copies one row, a `Word` at a time.
template <class Word>
__global__ void gather_rows_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const std::int64_t words = arguments.row_bytes / sizeof(Word);
  const Word* from = static_cast<const Word*>(arguments.table) + arguments.indices[blockIdx.x] * words;
  Word* to = static_cast<Word*>(arguments.out) + blockIdx.x * words;
  for (std::int64_t i = threadIdx.x; i < words; i += kThreads) to[i] = from[i];
}

}  // namespace

void gather_rows(const GatherCall& call) {
  const Arguments arguments{call.table.data, static_cast<const std::int32_t*>(call.indices.data),
                            call.out.data, call.out.shape[1] * size_of(call.out.dtype)};
  const Queue queue{call.out.device, call.stream};
  const Grid grid{dim3(call.out.shape[0]), kThreads};
  const auto address = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  if ((address(arguments.table) | address(arguments.out) | arguments.row_bytes) % sizeof(uint4) == 0) {
    launch<gather_rows_kernel<uint4>>(queue, grid, arguments);
  } else {
    launch<gather_rows_kernel<std::byte>>(queue, grid, arguments);
  }
}

}  // namespace halfbyte::cuda
