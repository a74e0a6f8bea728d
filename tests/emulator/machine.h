// A GPU's threads as fibers of one host thread.
//
// Clusters run one after another. Within one, a warp runs until all its lanes wait, and background copies
// land only when nothing else can move. So a missing barrier or wait gives a wrong result every time, not
// rarely.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "device/cuda/launch.h"

// NOLINTBEGIN: CUDA fixes these names.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
// NOLINTEND

namespace halfbyte::emulator {

inline constexpr int kLanes = 32;

/// Fills memory that nobody has written, or that a copy is about to. It is a NaN in every float type.
inline constexpr int kPoison = 0xFF;

/// The card that is played: an H100, or an A100 if HALFBYTE_EMULATED_GPU is 80. It has few multiprocessors,
/// so that persistent blocks take several tiles of a small problem.
struct Card {
  int compute_capability;
  int multiprocessors;
  int shared_bytes_per_block;
};
const Card& card();

/// Names the running thread, and aborts.
[[noreturn]] void fault(std::string_view what);

/// Runs `kernel` once for each thread of the grid.
void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel);

/// Runs `work` now, or records it if `stream` is being captured.
void enqueue(Stream stream, std::function<void()> work);

template <auto kKernel, class Argument>
void launch(const cuda::Queue& queue, const cuda::Grid& grid, const Argument& argument) {
  enqueue(queue.stream, [grid, argument] { run_grid(grid, [&] { kKernel(argument); }); });
}

// The rest is for the running thread.

int lane();
int warp_in_cluster();
int block_rank();
int cluster_blocks();

void suspend_until(bool (*ready)(const void*), const void* context);

template <class Condition>
void wait_until(const Condition& condition) {
  if (condition()) return;
  suspend_until([](const void* it) { return (*static_cast<const Condition*>(it))(); }, &condition);
}

/// Threads that have exited count as arrived at a barrier of the whole block or cluster.
void block_barrier();
void named_barrier(int name, int threads);
void arrive_at_barrier(int name, int threads);
void cluster_barrier();

/// Waits for the lanes of `mask`. One of them then gets the operands of all, null for those that have exited;
/// the others get null. `instruction` must be the same in all.
void* const* meet(std::uint32_t mask, void* operands, const void* instruction);

/// An instruction of the whole warp: `execute` is called once, with each lane's operands.
template <class Operands, class Execute>
void across_warp(Operands& mine, Execute execute, std::uint32_t mask = ~0U) {
  static const char kInstruction = 0;
  if (void* const* all = meet(mask, &mine, &kInstruction)) execute(reinterpret_cast<Operands* const*>(all));
}

void in_background(std::function<void()> copy);
void note_dependency_wait();

std::byte* dynamic_shared();
std::byte* static_shared(const void* variable, std::size_t bytes, std::size_t alignment);

template <class Variable>
Variable& static_shared() {
  static const char kVariable = 0;
  return *reinterpret_cast<Variable*>(static_shared(&kVariable, sizeof(Variable), alignof(Variable)));
}

/// Addresses span the shared memory of the whole cluster.
std::uint32_t shared_address(const void* pointer);
std::byte* shared_pointer(std::uint32_t address);

/// The same place in another block, which must not have exited.
std::uint32_t address_in_block(std::uint32_t address, int rank);

}  // namespace halfbyte::emulator
