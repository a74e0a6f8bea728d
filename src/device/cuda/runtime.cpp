#include "device/cuda/runtime.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "core/check.h"
#include "device/cuda/graph.h"
#include "device/cuda/memory.h"
#include "device/cuda/ownership.h"

namespace halfbyte {
namespace {

using cuda::BlockingScope;
using cuda::check_allocation;
using cuda::check_driver;
using cuda::own;

class CudaEvent final : public Event {
 public:
  CudaEvent(Device device, unsigned flags) : device_(device) {
    const DeviceScope scope(device);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, flags), "creating an event");
    event_ = own(device, event, cudaEventDestroy);
  }

  void record(Stream stream) override {
    const DeviceScope scope(device_);
    check_cuda(cudaEventRecord(get(), native(stream)), "recording an event");
  }

  bool reached() override {
    const BlockingScope scope(device_);
    const cudaError_t status = cudaEventQuery(get());
    if (status != cudaErrorNotReady) check_cuda(status, "asking for an event");
    return status == cudaSuccess;
  }

  void wait() override {
    const BlockingScope scope(device_);
    check_cuda(cudaEventSynchronize(get()), "waiting for an event");
  }

  cudaEvent_t get() const { return event_.get(); }

 private:
  Device device_;
  std::shared_ptr<CUevent_st> event_;
};

void refuse_recording(Stream stream, const char* what) {
  if (cuda::Recording::of(stream) != nullptr) fail<UnsupportedError>(what, " cannot be recorded");
}

CUresult set_context(CUcontext context) {
  static const auto set_current = HALFBYTE_DRIVER_FUNCTION(cuCtxSetCurrent);
  return set_current(context);
}

class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(int index) : device_(Device::cuda(index)), memory_(device_) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
    info_.name = properties.name;
    info_.compute_capability = properties.major * 10 + properties.minor;
    info_.hopper_kernels =
        info_.compute_capability == 90 && cuda_architectures().find("90a") != std::string::npos;
    has_kernels_ = targets_run_on(cuda_architectures(), info_.compute_capability);
    info_.multiprocessors = properties.multiProcessorCount;
    info_.shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin);
    int kilohertz = 0;
    check_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index),
               "reading the memory clock");
    // Two transfers a cycle. Integrated GPUs may report no clock.
    info_.memory_bytes_per_second = std::max(2e3 * kilohertz * properties.memoryBusWidth / 8, 1e11);
  }

  const GpuInfo& info() const { return info_; }

  bool has_kernels() const { return has_kernels_; }

  /// The primary context, which frameworks share. It is opened at the first call, and never closed.
  CUcontext context() {
    if (CUcontext opened = context_.load(std::memory_order_acquire)) return opened;
    CUdevice device = 0;
    CUcontext retained = nullptr;
    check_driver(HALFBYTE_DRIVER_FUNCTION(cuDeviceGet)(&device, device_.index), "finding a device");
    check_driver(HALFBYTE_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain)(&retained, device), "opening a device");
    context_.store(retained, std::memory_order_release);
    return retained;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return memory_.allocate(bytes); }
  std::unique_ptr<Mapping> create_mapping() override { return memory_.create_mapping(); }

  std::shared_ptr<void> allocate_staging(std::size_t bytes) override {
    const BlockingScope scope(device_);
    void* data = nullptr;
    check_allocation(cudaMallocHost(&data, bytes), bytes);
    return own(device_, data, cudaFreeHost);
  }

  std::shared_ptr<void> allocate_on(Stream stream, std::size_t bytes) override {
    refuse_recording(stream, "an allocation");
    const BlockingScope scope(device_);
    void* data = nullptr;
    check_allocation(cudaMallocAsync(&data, bytes, native(stream)), bytes);
    return {data, [stream, device = device_](void* memory) {
              cuda::release_on(device, [&] { cudaFreeAsync(memory, native(stream)); });
            }};
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const BlockingScope scope(device_);  // A copy to or from pageable memory waits.
    if (cuda::Recording* recording = cuda::Recording::of(stream)) return recording->add_copy(to, from, bytes);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copying memory");
  }

  void fill(void* to, unsigned char byte, std::size_t bytes, Stream stream) override {
    refuse_recording(stream, "a fill");
    const DeviceScope scope(device_);
    check_cuda(cudaMemsetAsync(to, byte, bytes, native(stream)), "filling memory");
  }

  std::shared_ptr<void> create_stream() override {
    const DeviceScope scope(device_);
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return own(device_, stream, cudaStreamDestroy);
  }

  void synchronize(Stream stream) override {
    refuse_recording(stream, "a wait");
    const BlockingScope scope(device_);
    check_cuda(cudaStreamSynchronize(native(stream)), "waiting for a stream");
  }

  std::unique_ptr<Event> create_event() override {
    return std::make_unique<CudaEvent>(device_, cudaEventDisableTiming);
  }

  bool is_capturing(Stream stream) override {
    const DeviceScope scope(device_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(native(stream), &status), "asking whether a stream is being captured");
    return status != cudaStreamCaptureStatusNone;
  }

  std::function<void()> capture(Stream stream, std::function<void()> work) override {
    const DeviceScope scope(device_);
    check_cuda(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeThreadLocal),
               "starting a capture");
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(native(stream), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check_cuda(cudaStreamEndCapture(native(stream), &graph), "ending a capture");
    return instantiate(own(device_, graph, cudaGraphDestroy).get(), stream);
  }

  std::function<void()> record(Stream stream, std::function<void()> work) override {
    const BlockingScope scope(device_);
    cudaGraph_t graph = nullptr;
    check_cuda(cudaGraphCreate(&graph, 0), "creating a graph");
    const auto owned = own(device_, graph, cudaGraphDestroy);
    {
      const cuda::Recording recording(graph, stream);
      work();
    }
    return instantiate(graph, stream);
  }

  double time(Stream stream, const std::function<void()>& work) override {
    const DeviceScope scope(device_);
    CudaEvent start(device_, cudaEventDefault);
    CudaEvent stop(device_, cudaEventDefault);
    start.record(stream);
    work();
    stop.record(stream);
    stop.wait();
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a time");
    return milliseconds * 1e-3;
  }

  std::string name() const override { return info_.name; }

  std::size_t free_bytes() const override {
    const DeviceScope scope(device_);
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "reading the free memory");
    return free;
  }

 private:
  std::function<void()> instantiate(cudaGraph_t graph, Stream stream) const {
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
    return [owned = own(device_, executable, cudaGraphExecDestroy), stream, device = device_] {
      const DeviceScope scope(device);
      check_cuda(cudaGraphLaunch(owned.get(), native(stream)), "replaying a graph");
    };
  }

  Device device_;
  cuda::Memory memory_;
  GpuInfo info_;
  bool has_kernels_ = false;
  std::atomic<CUcontext> context_ = nullptr;
};

std::string version_text(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

std::string why_missing() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return concat("this machine has ", count, " GPU(s)");
  cudaGetLastError();
  int driver = 0;
  if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) {
    return concat("the driver supports CUDA ", version_text(driver), ", but halfbyte was built with ",
                  version_text(CUDART_VERSION), " (update the driver, or reinstall with an older toolkit)");
  }
  return concat("no usable GPU or driver (", cudaGetErrorName(status), ")");
}

CudaRuntime& checked_runtime(int index) {
  // Never destroyed, since a program's own statics may drop memory later.
  static std::deque<CudaRuntime>& runtimes = *[] {
    auto all = std::make_unique<std::deque<CudaRuntime>>();
    for (int i = 0; i < cuda_device_count(); ++i) all->emplace_back(i);
    return all.release();
  }();
  if (index < 0 || index >= std::ssize(runtimes)) {
    fail<DeviceError>("cuda:", index, " is not available: ", why_missing());
  }
  CudaRuntime& runtime = runtimes[index];
  if (runtime.has_kernels()) return runtime;
  const int capability = runtime.info().compute_capability;
  fail<DeviceError>("cuda:", index, " (", runtime.name(), ") is sm_", capability,
                    capability < 80 ? "; halfbyte needs sm_80 or later"
                                    : concat(", but halfbyte was built only for ", cuda_architectures(),
                                             " (reinstall with HALFBYTE_CUDA_ARCHITECTURES=", capability,
                                             capability == 90 ? "a)" : ")"));
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next valid call would report this error again.
  if (status == cudaErrorMemoryAllocation) fail<OutOfMemoryError>("out of GPU memory while ", action);
  fail<DeviceError>("CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

void* find_driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "looking up a function of the driver");
  if (function == nullptr) fail<DeviceError>("the CUDA driver is too old: it has no ", name);
  return function;
}

DeviceScope::DeviceScope(Device device) : current_(checked_runtime(device.index).context()) {
  static const auto get_current = HALFBYTE_DRIVER_FUNCTION(cuCtxGetCurrent);
  check_driver(get_current(&previous_), "reading the current device");
  if (previous_ != current_) check_driver(set_context(current_), "selecting a device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first lookup throws, and the constructor made it.
DeviceScope::~DeviceScope() {
  if (previous_ != current_) set_context(previous_);
}

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string cuda_architectures() { return HALFBYTE_CUDA_ARCHITECTURES; }

Runtime& cuda_runtime(int index) { return checked_runtime(index); }

const GpuInfo& gpu_info(Device device) { return checked_runtime(device.index).info(); }

}  // namespace halfbyte
