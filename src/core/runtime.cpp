// Device names, and the CPU side of core/runtime.h.
#include "core/runtime.h"

#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <charconv>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "core/check.h"
#include "core/free_memory.h"

namespace halfbyte {
namespace {

/// A child of fork has none of its parent's OpenMP threads, and libgomp would wait for them for ever. So they
/// end before a fork, and each side starts its own with its next parallel region.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

/// The text after the colon on the first line of a /proc file that starts with `key`.
std::string proc_value(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t value = line.find_first_not_of(" \t:", key.size());
    if (line.starts_with(key) && value != std::string::npos) return line.substr(value);
  }
  return {};
}

[[noreturn]] void out_of_memory(std::size_t bytes) {
  fail<OutOfMemoryError>("out of memory while allocating ", bytes, " bytes");
}

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// Weights are streamed once per token, so TLB misses would cost a good part of the bandwidth. They get a
/// mapping of their own: aligned within the heap, each would strand the resident pages of earlier
/// temporaries.
[[maybe_unused]] std::shared_ptr<void> map_huge_pages(std::size_t bytes) {
  const std::size_t mapped = bytes + kHugePageBytes;
  if (mapped < bytes) out_of_memory(bytes);
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) out_of_memory(bytes);
  void* data = start;
  std::size_t space = mapped;
  std::align(kHugePageBytes, bytes, data, space);
  madvise(data, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  return {data, [start, mapped](void* /*data*/) { munmap(start, mapped); }};
}

/// Pages that were never written take no memory, also after the kernel has moved the mapping.
class CpuMapping final : public Mapping {
 public:
  CpuMapping() = default;
  CpuMapping(const CpuMapping&) = delete;
  CpuMapping& operator=(const CpuMapping&) = delete;
  ~CpuMapping() override {
    if (bytes_ > 0) munmap(data_, bytes_);
  }

  void grow(std::size_t bytes) override {
    if (bytes <= bytes_) return;
    void* data = bytes_ == 0
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
    if (data == MAP_FAILED) out_of_memory(bytes - bytes_);
    madvise(data, bytes, MADV_HUGEPAGE);
    data_ = data;
    bytes_ = bytes;
  }

  void* data() const override { return data_; }
  std::size_t bytes() const override { return bytes_; }
  std::size_t reserved_bytes() const override { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

/// The CPU has done its work when a call returns.
class CpuEvent final : public Event {
 public:
  void record(Stream /*stream*/) override {}
  bool reached() override { return true; }
  void wait() override {}
};

class CpuRuntime final : public Runtime {
 public:
  std::shared_ptr<void> allocate(std::size_t bytes) override {
#ifndef HALFBYTE_SANITIZED  // ASan guards heap blocks, but not mappings.
    if (bytes >= kHugePageBytes) return map_huge_pages(bytes);
#endif
    void* data = nullptr;
    if (posix_memalign(&data, 256, bytes) != 0) out_of_memory(bytes);
    return {data, [](void* memory) { std::free(memory); }};
  }

  std::unique_ptr<Mapping> create_mapping() override { return std::make_unique<CpuMapping>(); }
  std::shared_ptr<void> allocate_staging(std::size_t bytes) override { return allocate(bytes); }
  std::shared_ptr<void> allocate_on(Stream /*stream*/, std::size_t bytes) override { return allocate(bytes); }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void fill(void* to, unsigned char byte, std::size_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memset(to, byte, bytes);
  }

  std::shared_ptr<void> create_stream() override { return nullptr; }
  void synchronize(Stream /*stream*/) override {}
  std::unique_ptr<Event> create_event() override { return std::make_unique<CpuEvent>(); }
  bool is_capturing(Stream /*stream*/) override { return false; }
  std::function<void()> capture(Stream /*stream*/, std::function<void()> work) override { return work; }
  std::function<void()> record(Stream /*stream*/, std::function<void()> work) override { return work; }

  double time(Stream /*stream*/, const std::function<void()>& work) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  std::string name() const override {
    const std::string model = proc_value("/proc/cpuinfo", "model name");
    return model.empty() ? "CPU" : model;
  }

  std::size_t free_bytes() const override { return free_host_bytes(); }
};

}  // namespace

#if !HALFBYTE_CUDA
[[noreturn]] static void no_back_end(int index) {
  fail<DeviceError>("cuda:", index,
                    " is not available: this build has no CUDA back end (reinstall with nvcc on PATH)");
}
Runtime& cuda_runtime(int index) { no_back_end(index); }
int cuda_device_count() { return 0; }
std::string cuda_architectures() { return {}; }
const GpuInfo& gpu_info(Device device) { no_back_end(device.index); }
#endif

Runtime& Runtime::of(Device device) {
  static CpuRuntime cpu;
  return device.kind == DeviceKind::cpu ? cpu : cuda_runtime(device.index);
}

bool targets_run_on(const std::string& targets, int compute_capability) {
  std::istringstream words(targets);
  for (std::string target; words >> target;) {
    const int least = std::stoi(target);
    if (target.ends_with('a') ? compute_capability == least : compute_capability >= least) return true;
  }
  return false;
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : concat("cuda:", device.index);
}

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  if (text.starts_with(kPrefix)) {
    int index = -1;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data() + kPrefix.size(), end, index).ptr == end && index >= 0)
      return Device::cuda(index);
  }
  fail("device: expected cpu, cuda or cuda:N, found '", text, "'");
}

}  // namespace halfbyte
