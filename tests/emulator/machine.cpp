#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "core/arithmetic.h"

// NOLINTBEGIN
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
// NOLINTEND

namespace halfbyte::emulator {
namespace {

constexpr int kMaxClusterBlocks = 8;
constexpr int kStaticBytes = 48 << 10;
constexpr int kBlockBytes = 288 << 10;  ///< Static variables, then dynamic memory, then a guard.
constexpr int kGuardBytes = 4 << 10;
constexpr std::size_t kStackBytes = 128 << 10;

struct Barrier {
  int arrived = 0;
  int generation = 0;
};

struct Block {
  uint3 index{};
  int live = 0;
  bool waited_for_predecessor = false;
  std::array<Barrier, 16> barriers;
};

struct Warp {
  std::uint32_t arrived = 0;
  std::uint32_t released = 0;
  std::uint32_t exited = 0;
  std::array<void*, kLanes> operands{};
  std::array<const void*, kLanes> instructions{};
};

/// Lives for good, and runs one thread of one cluster after another.
struct Fiber {
  std::jmp_buf place;
  std::unique_ptr<std::byte[]> stack;  // NOLINT: left untouched, so that it takes no memory.
  bool (*ready)(const void*) = nullptr;
  const void* context = nullptr;
  int rank = 0;
  int thread = 0;
  int warp = 0;
};

struct Machine {
  const std::function<void()>* kernel = nullptr;
  std::deque<Fiber> fibers;
  Fiber* running = nullptr;
  std::jmp_buf scheduler;

  std::vector<Block> blocks;
  std::vector<Warp> warps;
  Barrier cluster_barrier;
  int live = 0;
  std::deque<std::function<void()>> copies;

  std::map<const void*, int> static_offsets;
  int static_bytes = 0;
  int dynamic_bytes = 0;
  alignas(1024) std::array<std::byte, std::size_t{kMaxClusterBlocks} * kBlockBytes> shared;
} machine;

Block& block() { return machine.blocks[machine.running->rank]; }
Warp& warp() { return machine.warps[machine.running->warp]; }
std::byte* memory_of(int rank) { return machine.shared.data() + std::ptrdiff_t{rank} * kBlockBytes; }

// Fibers switch by longjmp: swapcontext makes a system call each time.
void yield() {
  if (_setjmp(machine.running->place) == 0) _longjmp(machine.scheduler, 1);
}

void fiber_main() {
  for (;; yield()) {
    (*machine.kernel)();
    warp().exited |= 1U << lane();
    --block().live;
    --machine.live;
  }
}

void resume(Fiber& fiber) {
  machine.running = &fiber;
  fiber.ready = nullptr;
  threadIdx = {static_cast<unsigned>(fiber.thread), 0, 0};
  blockIdx = block().index;
  if (_setjmp(machine.scheduler) != 0) return;
  if (fiber.stack) _longjmp(fiber.place, 1);

  fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);  // NOLINT
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

/// Returns whether any lane moved.
bool run_warp(int index, bool backwards) {
  for (bool moved = false;; moved = true) {
    bool any = false;
    for (int i = 0; i < kLanes; ++i) {
      const int lane = backwards ? kLanes - 1 - i : i;
      Fiber& fiber = machine.fibers[index * kLanes + lane];
      if ((machine.warps[index].exited >> lane & 1) != 0) continue;
      machine.running = &fiber;
      if (fiber.ready != nullptr && !fiber.ready(fiber.context)) continue;
      resume(fiber);
      any = true;
    }
    if (!any) return moved;
  }
}

void start_cluster(const cuda::Grid& grid, uint3 first) {
  const int block_warps = ceil_div(grid.threads, kLanes);
  machine.blocks.assign(grid.cluster_blocks, {});
  machine.warps.assign(static_cast<std::size_t>(grid.cluster_blocks) * block_warps, {});
  machine.fibers.resize(std::max(machine.fibers.size(), machine.warps.size() * kLanes));
  machine.cluster_barrier = {};
  machine.live = grid.cluster_blocks * grid.threads;
  for (int rank = 0; rank < grid.cluster_blocks; ++rank) {
    machine.blocks[rank] = {.index = {first.x + rank, first.y, first.z}, .live = grid.threads};
    std::memset(memory_of(rank), kPoison, kStaticBytes + grid.shared_bytes + kGuardBytes);
    for (int thread = 0; thread < block_warps * kLanes; ++thread) {
      Fiber& fiber = machine.fibers[rank * block_warps * kLanes + thread];
      fiber.rank = rank;
      fiber.thread = thread;
      fiber.warp = rank * block_warps + thread / kLanes;
      if (thread >= grid.threads) machine.warps[fiber.warp].exited |= 1U << thread % kLanes;
    }
  }
}

void check_finished_cluster() {
  if (!machine.copies.empty()) fault("a block exited while a copy into it was in flight");
  if (machine.static_bytes + machine.dynamic_bytes > card().shared_bytes_per_block) {
    fault("the kernel takes more shared memory than the card has");
  }
  for (int rank = 0; rank < cluster_blocks(); ++rank) {
    const std::byte* guard = memory_of(rank) + kStaticBytes + machine.dynamic_bytes;
    if (std::count(guard, guard + kGuardBytes, std::byte{kPoison}) != kGuardBytes) {
      fault("a block wrote past its shared memory");
    }
  }
}

/// Returns whether any block waited for the kernel before it.
bool run_cluster(const cuda::Grid& grid, uint3 first) {
  static bool backwards = false;  // A race that one order hides shows in the other.
  backwards = !backwards;
  start_cluster(grid, first);
  const auto warps = static_cast<int>(machine.warps.size());
  while (machine.live > 0) {
    bool moved = false;
    for (int i = 0; i < warps; ++i) moved |= run_warp(backwards ? warps - 1 - i : i, backwards);
    if (moved) continue;
    if (machine.copies.empty()) fault("deadlock");
    machine.copies.front()();
    machine.copies.pop_front();
  }
  check_finished_cluster();
  return std::ranges::any_of(machine.blocks, &Block::waited_for_predecessor);
}

void arrive_and_wait(Barrier& barrier, const int& expected) {
  const int generation = barrier.generation;
  ++barrier.arrived;
  wait_until([&] { return barrier.generation != generation || barrier.arrived >= expected; });
  if (barrier.generation == generation) barrier = {0, generation + 1};
}

}  // namespace

const Card& card() {
  static const Card chosen = [] {
    const char* setting = std::getenv("HALFBYTE_EMULATED_GPU");
    const bool ampere = setting != nullptr && std::string_view(setting) == "80";
    return ampere ? Card{80, 4, 163 << 10} : Card{90, 4, 227 << 10};
  }();
  return chosen;
}

void fault(std::string_view what) {
  std::fprintf(stderr, "emulated GPU, block (%u, %u, %u), thread %u: %.*s\n", blockIdx.x, blockIdx.y,
               blockIdx.z, threadIdx.x, static_cast<int>(what.size()), what.data());
  std::abort();
}

void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel) {
  const dim3 blocks = grid.blocks;
  if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0 || blocks.y > 65535 || blocks.z > 65535 ||
      grid.threads < 1 || grid.threads > 1024 || grid.shared_bytes > card().shared_bytes_per_block ||
      grid.cluster_blocks > (card().compute_capability < 90 ? 1 : kMaxClusterBlocks) ||
      blocks.x % grid.cluster_blocks != 0) {
    fault("the card cannot launch this grid");
  }
  machine.kernel = &kernel;
  machine.static_offsets.clear();
  machine.static_bytes = 0;
  machine.dynamic_bytes = grid.shared_bytes;
  gridDim = blocks;
  blockDim = dim3(grid.threads);
  bool waited = false;
  for (unsigned z = 0; z < blocks.z; ++z) {
    for (unsigned y = 0; y < blocks.y; ++y) {
      for (unsigned x = 0; x < blocks.x; x += grid.cluster_blocks) waited |= run_cluster(grid, {x, y, z});
    }
  }
  if (!waited) fault("the kernel never waited for the one before it");
}

int lane() { return machine.running->thread % kLanes; }
int warp_in_cluster() { return machine.running->warp; }
int block_rank() { return machine.running->rank; }
int cluster_blocks() { return static_cast<int>(machine.blocks.size()); }

void suspend_until(bool (*ready)(const void*), const void* context) {
  machine.running->ready = ready;
  machine.running->context = context;
  yield();
}

void block_barrier() { arrive_and_wait(block().barriers[0], block().live); }
void named_barrier(int name, int threads) { arrive_and_wait(block().barriers.at(name), threads); }
void arrive_at_barrier(int name, int threads) {
  Barrier& barrier = block().barriers.at(name);
  if (++barrier.arrived >= threads) barrier = {0, barrier.generation + 1};
}
void cluster_barrier() { arrive_and_wait(machine.cluster_barrier, machine.live); }

void* const* meet(std::uint32_t mask, void* operands, const void* instruction) {
  Warp& mine = warp();
  const std::uint32_t bit = 1U << lane();
  if ((mask & bit) == 0) fault("a lane is missing from its own mask");
  mine.operands[lane()] = operands;
  mine.instructions[lane()] = instruction;
  mine.arrived |= bit;
  wait_until([&] { return (mine.released & bit) != 0 || ((mine.arrived | mine.exited) & mask) == mask; });
  if ((mine.released & bit) != 0) {
    mine.released &= ~bit;
    return nullptr;
  }
  static std::array<void*, kLanes> all;
  const std::uint32_t present = mine.arrived & mask;
  for (int i = 0; i < kLanes; ++i) {
    all[i] = (present >> i & 1) != 0 ? mine.operands[i] : nullptr;
    if (all[i] != nullptr && mine.instructions[i] != instruction)
      fault("lanes met at different instructions");
  }
  mine.arrived &= ~mask;
  mine.released |= present & ~bit;
  return all.data();
}

void in_background(std::function<void()> copy) { machine.copies.push_back(std::move(copy)); }
void note_dependency_wait() { block().waited_for_predecessor = true; }

std::byte* dynamic_shared() { return memory_of(block_rank()) + kStaticBytes; }

std::byte* static_shared(const void* variable, std::size_t bytes, std::size_t alignment) {
  const auto [found, is_new] = machine.static_offsets.try_emplace(
      variable, static_cast<int>(round_up(machine.static_bytes, alignment)));
  if (is_new) machine.static_bytes = found->second + static_cast<int>(bytes);
  if (machine.static_bytes > kStaticBytes) fault("more than 48 KiB of static shared memory");
  return memory_of(block_rank()) + found->second;
}

std::uint32_t shared_address(const void* pointer) {
  const std::ptrdiff_t address = static_cast<const std::byte*>(pointer) - machine.shared.data();
  if (address < 0 || address >= std::ssize(machine.shared)) fault("a pointer is not to shared memory");
  return static_cast<std::uint32_t>(address);
}

std::byte* shared_pointer(std::uint32_t address) { return machine.shared.data() + address; }

std::uint32_t address_in_block(std::uint32_t address, int rank) {
  if (cluster_blocks() == 1 || rank >= cluster_blocks()) fault("the cluster has no such block");
  if (machine.blocks[rank].live == 0) fault("a block was addressed after it had exited");
  return rank * kBlockBytes + address % kBlockBytes;
}

}  // namespace halfbyte::emulator
