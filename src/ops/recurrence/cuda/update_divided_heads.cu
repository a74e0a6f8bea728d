// The state update of a prompt whose heads are too few to fill the card.
//
// The rows of a state never meet before the norm. So two or four blocks divide a head's rows, and a second
// kernel does the norm. The time is that of the recurrence's chain of dependent instructions, so four warps
// do nothing else. Four more prepare the next chunk of tokens, and add up what the last one left of S r.
#include <algorithm>

#include "device/cuda/ptx/barrier.cuh"
#include "ops/recurrence/cuda/state_rows.cuh"

namespace halfbyte::cuda {
namespace {

using rwkv::kHeadSize;

constexpr int kThreads = 2 * kStateThreads;
constexpr int kColumnParts = kWarpThreads / 4;

struct Arguments {
  StateUpdate update;
  float* y;        ///< [rows, channels]
  float* bonuses;  ///< [rows, heads]
};

template <int kRows>
class DividedHead {
 public:
  static constexpr int kParts = kWholeHeadRows / kRows;
  static constexpr int kPartRows = kHeadSize / kParts;

  struct Chunk {
    HeadToken tokens[kChunkTokens];
    float y[kChunkTokens][kColumnParts][kPartRows + 4 * kRows];  ///< Padded against bank conflicts.
  };

  __device__ DividedHead(const Arguments& arguments, Chunk* chunks)
      : arguments_(arguments),
        a_(arguments.update),
        chunks_(chunks),
        first_row_(blockIdx.x % kParts * kPartRows),
        head_(blockIdx.x / kParts % a_.heads),
        sequence_(blockIdx.x / kParts / a_.heads),
        begin_(a_.sequences.first_row(sequence_)),
        tokens_(a_.sequences.end_row(sequence_) - begin_) {}

  // Both roles meet before each chunk, and after the last.

  __device__ void run_recurrence() const {
    StateRows<kRows> state(first_row_, head_);
    const std::int64_t slot = a_.sequences.slot(sequence_);
    a_.sequences.fresh(sequence_) ? state.start_from(a_.initial_state) : state.load(a_.state, slot);
#pragma unroll 1
    for (int first = 0; first < tokens_; first += kChunkTokens) {
      Chunk& chunk = chunk_of(first);
      const auto step = [&](const typename StateRows<kRows>::Operands& operands, int token) {
        struct alignas(4 * kRows) Sums {
          float at[kRows];
        } y;
        state.step(operands, y.at);
        *reinterpret_cast<Sums*>(&chunk.y[token][lane_index() / 4][state.first_row() - first_row_]) = y;
      };
      meet();
      if (first + kChunkTokens > tokens_) {
#pragma unroll 1
        for (int i = 0; first + i < tokens_; ++i) step(state.read(chunk.tokens[i]), i);
        break;
      }
      auto operands = state.read(chunk.tokens[0]);
#pragma unroll
      for (int i = 0; i < kChunkTokens; ++i) {
        const auto next = state.read(chunk.tokens[min(i + 1, kChunkTokens - 1)]);
        step(operands, i);
        operands = next;
      }
    }
    meet();
    state.store(a_.state, slot);
  }

  __device__ void serve_recurrence() const {
    const int channel = threadIdx.x % kTokenLanes * 8;
    const int column = head_ * kHeadSize + channel;
    // Lanes past the last token repeat it, as they must take part in their warp's shuffles.
    uint4 inputs[kHeadInputs];
    const auto fetch_inputs = [&](int first) {
#pragma unroll
      for (int i = 0; i < kGate; ++i)
        inputs[i] =
            *a_.inputs[i].template vector<uint4>(begin_ + min(first + own_token(), tokens_ - 1), column);
    };
    fetch_inputs(0);
    Octet parameters[kNormWeight];
#pragma unroll
    for (int i = 0; i < kNormWeight; ++i) parameters[i] = a_.parameter(i, column);

#pragma unroll 1
    for (int first = 0; first < tokens_ + kChunkTokens; first += kChunkTokens) {
      const float bonus = prepare_token(
          inputs, a_.out.dtype, [&](int which) { return parameters[which]; }, channel,
          chunk_of(first).tokens[own_token()]);
      fetch_inputs(first + kChunkTokens);
      if (first + own_token() < tokens_ && first_row_ == 0 && channel == 0)
        arguments_.bonuses[std::int64_t{begin_ + first + own_token()} * a_.heads + head_] = bonus;
      meet();
      if (first > 0) add_column_parts(first - kChunkTokens);
    }
  }

 private:
  static __device__ void meet() { ptx::bar_sync<1, kThreads>(); }
  static __device__ int own_token() { return threadIdx.x % kStateThreads / kTokenLanes; }
  __device__ Chunk& chunk_of(unsigned first_token) const { return chunks_[first_token / kChunkTokens % 2]; }

  /// In the order of `StateRows`' own shuffles.
  __device__ void add_column_parts(int first) const {
    const int row = threadIdx.x % kTokenLanes * 4;
    if (row >= kPartRows || first + own_token() >= tokens_) return;
    Vec4 parts[kColumnParts];
#pragma unroll
    for (int i = 0; i < kColumnParts; ++i)
      parts[i] = as_vec4(*reinterpret_cast<const float4*>(&chunk_of(first).y[own_token()][i][row]));
    Vec4 sum;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](int i) { return parts[i].at[j] + parts[i + 1].at[j]; };
      sum.at[j] = (pair(0) + pair(2)) + (pair(4) + pair(6));
    }
    const std::int64_t token = begin_ + first + own_token();
    *reinterpret_cast<float4*>(arguments_.y + token * a_.out.width + head_ * kHeadSize + first_row_ + row) =
        as_float4(sum);
  }

  const Arguments& arguments_;
  const StateUpdate& a_;
  Chunk* chunks_;
  int first_row_;
  int head_;
  int sequence_;
  int begin_;
  int tokens_;
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    divided_heads_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const DividedHead<kRows> head(arguments, reinterpret_cast<typename DividedHead<kRows>::Chunk*>(memory));
  warp_index() < kStateThreads / kWarpThreads ? head.run_recurrence() : head.serve_recurrence();
}

__global__ void __launch_bounds__(kStateThreads)
    finish_heads_kernel(const __grid_constant__ Arguments arguments) {
  const StateUpdate& a = arguments.update;
  ptx::griddepcontrol_launch_dependents();
  const std::int64_t items = std::int64_t{a.rows} * a.heads;
  const std::int64_t wanted = std::int64_t{blockIdx.x} * kChunkTokens + threadIdx.x / kTokenLanes;
  const std::int64_t item = wanted < items ? wanted : items - 1;
  const int row = static_cast<int>(item / a.heads);
  const int column = static_cast<int>(item % a.heads) * kHeadSize + threadIdx.x % kTokenLanes * 8;
  ptx::griddepcontrol_wait();
  const uint4 value = *a.inputs[kValue].vector<uint4>(row, column);
  const uint4 gate = *a.inputs[kGate].vector<uint4>(row, column);
  const Octet y = load_octet(arguments.y + std::int64_t{row} * a.out.width + column);
  const DType dtype = a.out.dtype;
  const uint4 out =
      finish_token(y, to_octet(value, dtype), to_octet(gate, dtype), arguments.bonuses[item],
                   a.parameter(kNormWeight, column), a.parameter(kNormBias, column), a.epsilon, dtype);
  if (wanted < items) *a.out.vector<uint4>(row, column) = out;
}

template <int kRows>
void launch_divided(const Queue& queue, const Arguments& arguments) {
  using Head = DividedHead<kRows>;
  // More than half of the memory, or two blocks may share a multiprocessor while another idles.
  const int bytes = std::max<int>(2 * sizeof(typename Head::Chunk),
                                  gpu_info(queue.device).shared_bytes_per_block / 2 + 1024);
  const int blocks = arguments.update.sequences.count * arguments.update.heads * Head::kParts;
  launch<divided_heads_kernel<kRows>>(queue, {dim3(blocks), kThreads, bytes}, arguments);
}

}  // namespace

void update_divided_heads(const rwkv::StateUpdateCall& call, int blocks_per_head, void* workspace) {
  auto* y = static_cast<float*>(workspace);
  const Arguments arguments{StateUpdate(call), y, y + call.out.elements()};
  const Queue queue{call.out.device, call.stream};
  blocks_per_head == 2 ? launch_divided<2>(queue, arguments) : launch_divided<1>(queue, arguments);
  const std::int64_t items = call.out.shape[0] * arguments.update.heads;
  launch<finish_heads_kernel>(queue, {dim3(ceil_div(items, kChunkTokens)), kStateThreads}, arguments);
}

}  // namespace halfbyte::cuda
