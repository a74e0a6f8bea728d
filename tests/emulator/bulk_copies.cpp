#include "bulk_copies.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

#include "machine.h"

namespace halfbyte::emulator {
namespace {

struct Mbarrier {
  std::int64_t bytes : 24;
  std::int64_t pending : 16;
  std::int64_t arrivals : 16;
  std::uint64_t parity : 1;
};

void update(void* barrier, int arrivals, int bytes) {
  auto& state = *static_cast<Mbarrier*>(barrier);
  if (state.arrivals < 0) fault("an mbarrier was used before it was initialized");
  if (state.pending < arrivals) fault("an mbarrier got too many arrivals");
  state.pending -= arrivals;
  state.bytes += bytes;
  if (state.pending == 0 && state.bytes == 0) state = {0, state.arrivals, state.arrivals, !state.parity};
}

void check_alignment(const void* pointer, std::size_t alignment) {
  if (reinterpret_cast<std::uintptr_t>(pointer) % alignment != 0) fault("a copy's address is misaligned");
}

struct ThreadCopy {
  void* to;  ///< Null ends a group.
  const void* from;
  int bytes;
};

std::deque<ThreadCopy>& thread_copies() {
  static std::vector<std::deque<ThreadCopy>> all(8 << 10);
  return all[warp_in_cluster() * kLanes + lane()];
}

struct TensorMap {
  const std::byte* data;
  int element_bytes;
  bool swizzle;
  std::array<std::int64_t, 4> sizes;
  std::array<std::int64_t, 4> strides;  ///< In bytes.
  std::array<int, 4> box;

  int box_bytes() const { return box[0] * box[1] * box[2] * element_bytes; }

  void read_box(std::uint32_t to, std::array<int, 4> corner) const {
    const int row_bytes = box[0] * element_bytes;
    for (int row = 0; row < box[1] * box[2]; ++row) {
      const std::int64_t y = corner[1] + row % box[1];
      const std::int64_t z = corner[2] + row / box[1];
      for (int byte = 0; byte < row_bytes; byte += 16, to += 16) {
        const std::int64_t x = std::int64_t{corner[0]} * element_bytes + byte;
        std::byte* piece = shared_pointer(swizzle ? swizzled(to) : to);
        std::memset(piece, 0, 16);
        const std::int64_t inside = std::min<std::int64_t>(sizes[0] * element_bytes - x, 16);
        if (inside > 0 && y < sizes[1] && z < sizes[2] && corner[3] < sizes[3]) {
          std::memcpy(piece, data + x + y * strides[1] + z * strides[2] + corner[3] * strides[3], inside);
        }
      }
    }
  }
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

}  // namespace

void mbarrier_init(void* barrier, int arrivals) {
  *static_cast<Mbarrier*>(barrier) = {0, arrivals, arrivals, 0};
}
void mbarrier_arrive(void* barrier, int expected_bytes) { update(barrier, 1, expected_bytes); }
void mbarrier_complete_bytes(void* barrier, int bytes) { update(barrier, 0, -bytes); }

bool mbarrier_test_wait(const void* barrier, std::uint32_t parity) {
  const auto& state = *static_cast<const Mbarrier*>(barrier);
  if (state.arrivals < 0) fault("an mbarrier was used before it was initialized");
  return state.parity != parity;
}

void mbarrier_wait(const void* barrier, std::uint32_t parity) {
  wait_until([&] { return mbarrier_test_wait(barrier, parity); });
}

void thread_copy(void* to, const void* from, int bytes) {
  check_alignment(to, 16);
  check_alignment(from, 16);
  std::memset(shared_pointer(shared_address(to)), kPoison, 16);
  thread_copies().push_back({to, from, bytes});
}

void commit_thread_copies() { thread_copies().push_back({}); }

void wait_for_thread_copies(int pending_groups) {
  std::deque<ThreadCopy>& copies = thread_copies();
  for (auto groups = std::ranges::count(copies, nullptr, &ThreadCopy::to); groups > pending_groups;) {
    const ThreadCopy copy = copies.front();
    copies.pop_front();
    if (copy.to == nullptr) {
      --groups;
      continue;
    }
    std::memset(copy.to, 0, 16);
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

void bulk_copy(void* to, const void* from, int bytes, void* barrier) {
  check_alignment(to, 16);
  check_alignment(from, 16);
  if (bytes % 16 != 0) fault("a bulk copy's size is no multiple of 16");
  std::memset(to, kPoison, bytes);
  in_background([=] {
    std::memcpy(to, from, bytes);
    mbarrier_complete_bytes(barrier, bytes);
  });
}

void tensor_copy(void* to, const CUtensorMap& map, std::array<int, 4> corner, void* barrier) {
  TensorMap tensor{};
  std::memcpy(&tensor, &map, sizeof(tensor));
  check_alignment(to, tensor.swizzle ? 1024 : 128);
  if (std::ranges::min(corner) < 0 || corner[0] * tensor.element_bytes % 16 != 0) fault("a box is misplaced");
  std::memset(to, kPoison, tensor.box_bytes());
  in_background([=] {
    tensor.read_box(shared_address(to), corner);
    mbarrier_complete_bytes(barrier, tensor.box_bytes());
  });
}

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                           const cuuint32_t* /*element_strides*/, CUtensorMapInterleave /*interleave*/,
                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                           CUtensorMapFloatOOBfill /*fill*/) {
  const int word_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 8;
  TensorMap tensor{static_cast<const std::byte*>(data),
                   type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : word_bytes,
                   swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
                   {1, 1, 1, 1},
                   {},
                   {1, 1, 1, 1}};
  bool valid = data != nullptr && reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    tensor.sizes.at(axis) = static_cast<std::int64_t>(sizes[axis]);
    tensor.strides.at(axis) = axis == 0 ? 0 : static_cast<std::int64_t>(strides[axis - 1]);
    tensor.box.at(axis) = static_cast<int>(box[axis]);
    valid &= sizes[axis] > 0 && box[axis] > 0 && box[axis] <= 256 && tensor.strides[axis] % 16 == 0;
  }
  const int row_bytes = tensor.box[0] * tensor.element_bytes;
  if (!valid || row_bytes % 16 != 0 || (tensor.swizzle && row_bytes != 128)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &tensor, sizeof(tensor));
  return CUDA_SUCCESS;
}

}  // namespace halfbyte::emulator
