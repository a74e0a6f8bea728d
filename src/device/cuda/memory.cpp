#include "device/cuda/memory.h"

#include <bit>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"
#include "device/cuda/ownership.h"

namespace halfbyte::cuda {

void check_allocation(cudaError_t status, std::size_t bytes) {
  if (status != cudaSuccess) check_cuda(status, concat("allocating ", bytes, " bytes").c_str());
}

/// Reserves addresses for the whole card, and maps a new piece of memory at each growth.
class Memory::VirtualMapping final : public Mapping {
 public:
  explicit VirtualMapping(Memory& memory) : memory_(memory) {
    const BlockingScope scope(memory.device_);
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, memory.device_.index};
    check_driver(HALFBYTE_DRIVER_FUNCTION(cuMemGetAllocationGranularity)(&granule_, &properties_,
                                                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "reading the size of a mapping");
    std::size_t free = 0;
    check_cuda(cudaMemGetInfo(&free, &reserved_), "reading the size of the memory");
    reserved_ = round_up(reserved_, granule_);
    check_driver(HALFBYTE_DRIVER_FUNCTION(cuMemAddressReserve)(&start_, reserved_, 0, 0, 0),
                 "reserving addresses");
  }

  VirtualMapping(const VirtualMapping&) = delete;
  VirtualMapping& operator=(const VirtualMapping&) = delete;

  ~VirtualMapping() override {
    release_on(memory_.device_, [&] {
      memory_.wait_for_streams();
      for (std::size_t offset = 0; const std::size_t bytes : pieces_)
        unmap(std::exchange(offset, offset + bytes), bytes);
      HALFBYTE_DRIVER_FUNCTION(cuMemAddressFree)(start_, reserved_);
    });
  }

  void grow(std::size_t bytes) override {
    if (bytes <= bytes_) return;
    if (bytes > reserved_) check_allocation(cudaErrorMemoryAllocation, bytes - bytes_);
    const BlockingScope scope(memory_.device_);
    const std::size_t added = round_up(bytes, granule_) - bytes_;
    const auto check = [&](CUresult status) { check_allocation(static_cast<cudaError_t>(status), added); };
    pieces_.reserve(pieces_.size() + 1);
    CUmemGenericAllocationHandle piece = 0;
    check(HALFBYTE_DRIVER_FUNCTION(cuMemCreate)(&piece, added, &properties_, 0));
    const CUresult mapped = HALFBYTE_DRIVER_FUNCTION(cuMemMap)(start_ + bytes_, added, 0, piece, 0);
    HALFBYTE_DRIVER_FUNCTION(cuMemRelease)(piece);  // It now lives as long as it is mapped.
    check(mapped);
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult opened = HALFBYTE_DRIVER_FUNCTION(cuMemSetAccess)(start_ + bytes_, added, &access, 1);
    if (opened != CUDA_SUCCESS) unmap(bytes_, added);
    check(opened);
    pieces_.push_back(added);
    bytes_ += added;
  }

  void* data() const override { return std::bit_cast<void*>(start_); }
  std::size_t bytes() const override { return bytes_; }
  std::size_t reserved_bytes() const override { return reserved_; }

 private:
  void unmap(std::size_t offset, std::size_t bytes) const {
    HALFBYTE_DRIVER_FUNCTION(cuMemUnmap)(start_ + offset, bytes);
  }

  Memory& memory_;
  CUmemAllocationProp properties_{};
  std::size_t granule_ = 0;
  CUdeviceptr start_ = 0;
  std::size_t reserved_ = 0;
  std::size_t bytes_ = 0;
  std::vector<std::size_t> pieces_;  ///< Their sizes.
};

std::unique_ptr<Mapping> Memory::create_mapping() {
  prepare_fence();
  return std::make_unique<VirtualMapping>(*this);
}

/// From the stream-ordered pool, which packs allocations. cudaMalloc would round each layer up to 2 MiB.
std::shared_ptr<void> Memory::allocate(std::size_t bytes) {
  const BlockingScope scope(device_);
  prepare_fence();
  void* data = nullptr;
  check_allocation(cudaMallocAsync(&data, bytes, cudaStreamPerThread), bytes);
  std::shared_ptr<void> memory(data, [this, device = device_](void* released) {
    release_on(device, [&] {
      wait_for_streams();
      cudaFreeAsync(released, cudaStreamPerThread);
      cudaStreamSynchronize(cudaStreamPerThread);  // The pool gives memory back to the driver at a wait.
    });
  });
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "waiting for an allocation");
  return memory;
}

void Memory::prepare_fence() {
  std::call_once(prepared_, [&] {
    const BlockingScope scope(device_);
    if (anchor_ == nullptr) check_allocation(cudaMalloc(&anchor_, 1), 1);
    check_allocation(cudaMalloc(&fence_, 1), 1);
  });
}

// cudaDeviceSynchronize is an error during any capture, in whatever mode, and spoils that capture. cudaFree
// waits for the same work, and leaves captures alone.
void Memory::wait_for_streams() {
  const std::scoped_lock lock(mutex_);
  if (fence_ == nullptr) check_allocation(cudaMalloc(&fence_, 1), 1);
  cudaFree(std::exchange(fence_, nullptr));
  cudaMalloc(&fence_, 1);
}

}  // namespace halfbyte::cuda
