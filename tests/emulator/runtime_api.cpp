// The part of the CUDA runtime that the library calls. Streams run their work at once, one call at a time.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "bulk_copies.h"
#include "core/arithmetic.h"
#include "device/cuda/graph.h"
#include "device/cuda/occupancy.h"
#include "machine.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): CUDA's
// names.
struct CUgraph_st {
  std::vector<std::function<void()>> steps;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {};
struct CUctx_st {};
struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

namespace emulator = halfbyte::emulator;

constexpr std::size_t kMemoryBytes = std::size_t{8} << 30;
constexpr std::size_t kPageBytes = 4096;

struct Mapping {
  void* start;
  std::size_t bytes;
};

std::recursive_mutex mutex;
std::map<void*, Mapping> allocations;
std::size_t allocated_bytes = 0;
std::map<void*, CUgraph_st*> captures;

CUctx_st primary_context;
thread_local CUcontext current_context = nullptr;

/// As in the real runtime, a call without a context opens that of GPU 0, and leaves it current.
void use_context() {
  if (current_context == nullptr) current_context = &primary_context;
}

CUresult get_context(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

CUresult get_device(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult retain_context(CUcontext* context, CUdevice /*device*/) {
  *context = &primary_context;
  return CUDA_SUCCESS;
}

bool capturing(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  return captures.contains(stream);
}

/// The memory ends, as nearly as its alignment allows, at a page that may not be touched.
cudaError_t allocate(void** data, std::size_t bytes) {
  use_context();
  const std::scoped_lock lock(mutex);
  if (bytes > kMemoryBytes - allocated_bytes) return cudaErrorMemoryAllocation;
  const std::size_t used = halfbyte::round_up(bytes, 256);
  const std::size_t usable = halfbyte::round_up(used, kPageBytes);
  const std::size_t mapped = usable + 2 * kPageBytes;
  auto* start = static_cast<std::byte*>(mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  mprotect(start + kPageBytes, usable, PROT_READ | PROT_WRITE);
  std::memset(start + kPageBytes, emulator::kPoison, usable);
  *data = start + kPageBytes + usable - used;
  allocations[*data] = {start, mapped};
  allocated_bytes += mapped;
  return cudaSuccess;
}

cudaError_t release(void* data) {
  use_context();
  const std::scoped_lock lock(mutex);
  const Mapping mapping = allocations.at(data);
  allocations.erase(data);
  allocated_bytes -= mapping.bytes;
  munmap(mapping.start, mapping.bytes);
  return cudaSuccess;
}

CUresult get_granularity(std::size_t* bytes, const CUmemAllocationProp* /*properties*/,
                         CUmemAllocationGranularity_flags /*option*/) {
  *bytes = std::size_t{2} << 20;
  return CUDA_SUCCESS;
}

CUresult reserve_addresses(CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
                           CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  *start = std::bit_cast<CUdeviceptr>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return CUDA_SUCCESS;
}

CUresult free_addresses(CUdeviceptr start, std::size_t bytes) {
  munmap(std::bit_cast<void*>(start), bytes);
  return CUDA_SUCCESS;
}

CUresult create_piece(CUmemGenericAllocationHandle* /*piece*/, std::size_t bytes,
                      const CUmemAllocationProp* /*properties*/, unsigned long long /*flags*/) {
  const std::scoped_lock lock(mutex);
  if (bytes > kMemoryBytes - allocated_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  allocated_bytes += bytes;
  return CUDA_SUCCESS;
}

CUresult release_piece(CUmemGenericAllocationHandle /*piece*/) { return CUDA_SUCCESS; }

CUresult map_piece(CUdeviceptr /*start*/, std::size_t /*bytes*/, std::size_t /*offset*/,
                   CUmemGenericAllocationHandle /*piece*/, unsigned long long /*flags*/) {
  return CUDA_SUCCESS;
}

CUresult open_piece(CUdeviceptr start, std::size_t bytes, const CUmemAccessDesc* /*access*/,
                    std::size_t /*count*/) {
  mprotect(std::bit_cast<void*>(start), bytes, PROT_READ | PROT_WRITE);
  std::memset(std::bit_cast<void*>(start), emulator::kPoison, bytes);
  return CUDA_SUCCESS;
}

CUresult unmap_piece(CUdeviceptr start, std::size_t bytes) {
  const std::scoped_lock lock(mutex);
  allocated_bytes -= bytes;
  mprotect(std::bit_cast<void*>(start), bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

template <class Object, class Value>
cudaError_t give(Object* to, Value value) {
  *to = value;
  return cudaSuccess;
}

template <class Object>
cudaError_t destroy(Object* object) {
  use_context();
  delete object;
  return cudaSuccess;
}

}  // namespace

void emulator::enqueue(Stream stream, std::function<void()> work) {
  const std::scoped_lock lock(mutex);
  const auto capture = captures.find(stream.handle);
  if (capture == captures.end()) return work();
  capture->second->steps.push_back(std::move(work));
}

cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  return give(value, 0);
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "an emulated error"; }
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "emulated GPU"};
  properties->major = emulator::card().compute_capability / 10;
  properties->multiProcessorCount = emulator::card().multiprocessors;
  properties->sharedMemPerBlockOptin = emulator::card().shared_bytes_per_block;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  static const std::map<std::string_view, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)},
      {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain_context)},
      {"cuMemAddressFree", reinterpret_cast<void*>(free_addresses)},
      {"cuMemAddressReserve", reinterpret_cast<void*>(reserve_addresses)},
      {"cuMemCreate", reinterpret_cast<void*>(create_piece)},
      {"cuMemGetAllocationGranularity", reinterpret_cast<void*>(get_granularity)},
      {"cuMemMap", reinterpret_cast<void*>(map_piece)},
      {"cuMemRelease", reinterpret_cast<void*>(release_piece)},
      {"cuMemSetAccess", reinterpret_cast<void*>(open_piece)},
      {"cuMemUnmap", reinterpret_cast<void*>(unmap_piece)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(emulator::encode_tensor_map)}};
  return give(function, functions.at(symbol));
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const std::scoped_lock lock(mutex);
  *free = kMemoryBytes - allocated_bytes;
  return give(total, kMemoryBytes);
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) { return allocate(data, bytes); }
cudaError_t cudaFree(void* data) { return release(data); }
cudaError_t cudaMallocHost(void** data, std::size_t bytes) { return allocate(data, bytes); }
cudaError_t cudaFreeHost(void* data) { return release(data); }
cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t /*stream*/) {
  return allocate(data, bytes);
}

/// Memory that is freed during a capture lives as long as the graph.
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  emulator::enqueue({stream}, [owner = std::shared_ptr<void>(data, release)] {});
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  emulator::enqueue({stream}, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, std::size_t bytes, cudaStream_t stream) {
  emulator::enqueue({stream}, [=] { std::memset(to, byte, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return give(stream, new CUstream_st);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return capturing(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const std::scoped_lock lock(mutex);
  return give(&captures[stream], new CUgraph_st);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::scoped_lock lock(mutex);
  return give(graph, captures.extract(stream).mapped());
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) { return give(graph, new CUgraph_st); }

// The emulator's launches have no nodes to add, so a recording is a capture.
halfbyte::cuda::Recording::Recording(cudaGraph_t graph, Stream stream) : graph_(graph), stream_(stream) {
  const std::scoped_lock lock(mutex);
  captures[stream.handle] = graph;
}
halfbyte::cuda::Recording::~Recording() {
  const std::scoped_lock lock(mutex);
  captures.erase(stream_.handle);
}
halfbyte::cuda::Recording* halfbyte::cuda::Recording::of(Stream /*stream*/) { return nullptr; }
void halfbyte::cuda::Recording::add_copy(void* to, const void* from, std::size_t bytes) {
  cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream_));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return give(executable, new CUgraphExec_st{*graph});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const auto& step : executable->steps) emulator::enqueue({stream}, step);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give(event, new CUevent_st);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }
cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  return give(&event->time, std::chrono::steady_clock::now());
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(stop->time - start->time).count());
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

int halfbyte::cuda::resident_clusters(const void* /*kernel*/, Device /*device*/, const Grid& grid) {
  return emulator::card().multiprocessors / grid.cluster_blocks;
}
