// The two GEMMs of a few tokens' experts, without a sort. A pair's row is its own number, and each of its
// blocks chooses the token's experts for itself.
//
// The first GEMM lets the second start only once the router has ended. So the second can route, and fetch its
// weights, while the first still runs.
#include "ops/gemm/cuda/weight_only/gemv_sm90.cuh"
#include "ops/moe/cuda/routed_gemv.h"
#include "ops/moe/cuda/routing.cuh"

namespace halfbyte::cuda {
namespace {

struct RoutedArguments {
  Arguments gemv;
  Router router;
  bool reads_tokens;  ///< The first GEMM, whose input has a row for each token and not for each pair.
  std::int32_t* pair_rows;
  float* pair_weights;
};

/// The grid is (blocks of a pair, pairs).
template <class T, int kBits, Codes kCodes>
__global__ void __launch_bounds__(kThreads, 2)
    routed_gemv_kernel(const __grid_constant__ RoutedArguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Barriers barriers;
  const int warp = warp_index();
  barriers.init(warp);
  if (arguments.reads_tokens) ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  const int pair = blockIdx.y;
  const int token = pair / arguments.router.config.top_k;
  const int slot = pair % arguments.router.config.top_k;
  const RoutedPair routed = arguments.router.route(token);
  if (arguments.reads_tokens && blockIdx.x == 0 && static_cast<int>(threadIdx.x) == slot) {
    arguments.pair_rows[pair] = routed.place < 0 ? -1 : pair;
    arguments.pair_weights[pair] = routed.weight;
  }
  const int matrix = __shfl_sync(kAllLanes, routed.place, slot);
  if (matrix < 0) return ptx::griddepcontrol_wait();

  const Gemm& whole = arguments.gemv.gemms[0];
  Gemm own = gemm_of_row<T>(whole, pair, matrix);
  if (arguments.reads_tokens) own.input.x = static_cast<const T*>(whole.input.x) + token * whole.input.stride;
  run_gemv_block<T, kBits, kCodes>(arguments.gemv, own, shared, barriers, warp);
}

}  // namespace

void launch_routed_gemv(const DispatchCall& call, const Gemv& gemv, bool reads_tokens) {
  const TileLayout& layout = gemv.gemm.layout;
  const RoutedArguments arguments{{GemvMemory(gemv.config, layout, 1), 0, {gemv.gemm}},
                                  Router(call),
                                  reads_tokens,
                                  static_cast<std::int32_t*>(call.pair_rows.data),
                                  static_cast<float*>(call.pair_weights.data)};
  const Queue queue{call.x.device, call.stream};
  const Grid grid = gemv_grid(queue.device, arguments.gemv, static_cast<int>(call.pair_rows.elements()));
  with_type(gemv.gemm.dtype, [&]<class T>() {
    with_bits(layout.bits, [&]<int kBits>() {
      if constexpr (kBits < 16) {
        if (layout.float_codes)
          return launch<routed_gemv_kernel<T, kBits, Codes::floats>>(queue, grid, arguments);
      }
      launch<routed_gemv_kernel<T, kBits, Codes::integers>>(queue, grid, arguments);
    });
  });
}

}  // namespace halfbyte::cuda
