#include "core/runtime.h"

#include <filesystem>
#include <fstream>
#include <thread>

#include "bench/native/random_weights.h"
#include "core/free_memory.h"
#include "core/region.h"
#include "halfbyte/linear.h"
#include "support/backends.h"
#include "support/expectations.h"

#if HALFBYTE_CUDA
#include "device/cuda/runtime.h"
#endif

namespace halfbyte::test {
namespace {

TEST(Device, NamesAreReadAndWritten) {
  for (const Device device : {Device::cpu(), Device::cuda(), Device::cuda(12)}) {
    EXPECT_EQ(parse_device(to_string(device)), device);
  }
  EXPECT_EQ(parse_device("cuda"), Device::cuda(0));
  for (const std::string name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "cpu:0"}) {
    EXPECT_EQ(error_of([&] { parse_device(name); }),
              "ArgumentError: device: expected cpu, cuda or cuda:N, found '" + name + "'");
  }
}

TEST(Device, AMissingGpuIsAnError) {
  const Device missing = Device::cuda(cuda_device_count());
  const std::string error = error_of([&] { Runtime::of(missing); });
  EXPECT_TRUE(error.starts_with("DeviceError: " + to_string(missing) + " is not available: ")) << error;
}

TEST(Device, ABuildKnowsTheCardsThatItHasCodeFor) {
  for (const int card : {80, 86, 89, 90, 100, 120}) {
    EXPECT_TRUE(targets_run_on("80 90a", card)) << card;
    EXPECT_EQ(targets_run_on("90a", card), card == 90) << card;
    EXPECT_EQ(targets_run_on("89", card), card >= 89) << card;
  }
  EXPECT_FALSE(targets_run_on("80 90a", 75));
}

#if HALFBYTE_CUDA
// Any runtime call outside a DeviceScope would leave GPU 0's context current, whichever GPU was meant.
TEST(Device, SmallUsesOf_cuda_LeaveAThreadWithoutAContext) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  std::thread([] {
    const Device device = Device::cuda(cuda_device_count() - 1);
    {
      Runtime& runtime = Runtime::of(device);
      const auto owned = runtime.create_stream();
      const Stream stream{owned.get()};
      const auto staging = runtime.allocate_staging(256);
      const auto x = runtime.allocate(256);
      const auto y = runtime.allocate_on(stream, 256);
      const Linear layer(reference::random_matrix({16, 128, Element::int4, 128}, 1), {}, {.device = device});
      const auto replay = runtime.capture(stream, [&] {
        runtime.fill(x.get(), 0, 256, stream);
        layer.run({x.get(), DType::float16, {1, 128}, device}, {y.get(), DType::float16, {1, 16}, device},
                  stream);
      });
      runtime.time(stream, replay);
    }
    CUcontext context = nullptr;
    EXPECT_EQ(HALFBYTE_DRIVER_FUNCTION(cuCtxGetCurrent)(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}
#endif

/// Of a machine with 1 MiB available and these further files.
std::size_t free_bytes_with(std::vector<std::pair<std::string, std::string>> files) {
  std::string root = ::testing::TempDir() + "halfbyte-XXXXXX";
  EXPECT_NE(mkdtemp(root.data()), nullptr);
  files.emplace_back("/proc/meminfo", "MemFree:   3 kB\nMemAvailable:   1024 kB\n");
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text;
  }
  const std::size_t bytes = free_host_bytes(root);
  std::filesystem::remove_all(root);
  return bytes;
}

TEST(FreeMemory, IsTheMachinesWithoutANearerLimit) {
  EXPECT_EQ(free_bytes_with({}), 1U << 20);
  for (const char* limit : {"max\n", "9223372036854771712\n"}) {
    EXPECT_EQ(free_bytes_with({{"/proc/self/cgroup", "0::/\n"}, {"/sys/fs/cgroup/memory.max", limit}}),
              1U << 20);
  }
}

TEST(FreeMemory, AnAncestorsLimitAppliesAndCachedFilesAreFree) {
  EXPECT_EQ(
      free_bytes_with({{"/proc/self/cgroup", "0::/pod/job\n"},
                       {"/sys/fs/cgroup/pod/job/memory.max", "8000\n"},
                       {"/sys/fs/cgroup/pod/memory.max", "9000\n"},
                       {"/sys/fs/cgroup/pod/memory.current", "5000\n"},
                       {"/sys/fs/cgroup/pod/memory.stat", "file 999\ninactive_file 300\nactive_file 20\n"}}),
      4320U);
}

TEST(FreeMemory, AVersion1ContainerOverItsLimitHasNone) {
  for (const auto& [usage, expected] : {std::pair{"700\n", 350U}, {"1100\n", 0U}}) {
    EXPECT_EQ(free_bytes_with({{"/proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/\n"},
                               {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"},
                               {"/sys/fs/cgroup/memory/memory.usage_in_bytes", usage},
                               {"/sys/fs/cgroup/memory/memory.stat", "total_inactive_file 50\n"}}),
              expected);
  }
}

class RuntimeTest : public BackendTest {};

TEST_P(RuntimeTest, MemoryIsAligned) {
  for (const std::size_t bytes : {1, 1000, 3 << 20}) {
    for (const auto& memory : {runtime().allocate(bytes), runtime().allocate_on(place().stream, bytes)}) {
      EXPECT_NE(memory, nullptr);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory.get()) % 256, 0U);
    }
  }
}

TEST_P(RuntimeTest, ReplaysCopiesAndFills) {
  DeviceTensor from(place(), DType::float32, {3});
  const DeviceTensor to(place(), DType::float32, {3});
  const auto replay = runtime().capture(place().stream, [&] {
    runtime().copy(to.view().data, from.view().data, 12, place().stream);
    runtime().fill(to.view().data, 0, 4, place().stream);
  });
  for (const float value : {5.0F, 6.0F}) {
    from.fill(std::vector(3, value));
    replay();
    EXPECT_EQ(to.download(), (std::vector{0.0F, value, value}));
  }
}

TEST_P(RuntimeTest, SmallAndLargeRegionsKeepTheirContents) {
  Region region(place().device);
  std::vector<std::size_t> sizes;
  const auto last_byte = [&](std::size_t size) { return static_cast<std::byte*>(region.data()) + size - 1; };
  for (const std::size_t size :
       {std::size_t{100}, std::size_t{5000}, Region::kLeastMappedBytes + 1, 3 * Region::kLeastMappedBytes}) {
    const void* before = region.data();
    region.grow(size, place().stream);
    if (on_gpu() && sizes.size() == 3) {
      EXPECT_EQ(region.data(), before);
    }
    sizes.push_back(size);
    runtime().fill(last_byte(size), sizes.size(), 1, place().stream);
  }
  EXPECT_THROW(region.grow(std::size_t{1} << 60, place().stream), OutOfMemoryError);
  runtime().synchronize(place().stream);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    unsigned char found = 0;
    runtime().copy_now(&found, last_byte(sizes[i]), 1);
    EXPECT_EQ(found, i + 1);
  }
}

TEST_P(RuntimeTest, ARegionGrowsPastHalfOfTheGpu) {
  if (!on_gpu()) GTEST_SKIP() << "the host's memory is not ours to fill";
  const std::size_t free = runtime().free_bytes();
  {
    Region region(place().device);
    for (const double share : {0.3, 0.6})
      region.grow(static_cast<std::size_t>(share * static_cast<double>(free)), place().stream);
    runtime().fill(region.data(), 1, region.bytes(), place().stream);
  }
  EXPECT_GT(runtime().free_bytes(), free / 2);
}

TEST_P(RuntimeTest, DroppingMemoryWaitsForEveryStream) {
  constexpr std::size_t kBytes = std::size_t{256} << 20;
  const auto busy = runtime().allocate(kBytes);
  const auto event = runtime().create_event();
  auto dropped = runtime().allocate(1000);
  for (int i = 0; i < (on_gpu() ? 300 : 1); ++i) runtime().fill(busy.get(), 0, kBytes, place().stream);
  event->record(place().stream);
  EXPECT_EQ(event->reached(), !on_gpu());
  dropped.reset();
  EXPECT_TRUE(event->reached());
}

TEST_P(RuntimeTest, DroppingMemoryBreaksNoCapture) {
  const auto use_and_drop = [] {
    runtime().allocate(1000);
    runtime().allocate_staging(1000);
    Region(GetParam().device).grow(Region::kLeastMappedBytes, {});
  };
  DeviceTensor target(place(), DType::float32, {1}, std::vector{1.0F});
  runtime().capture(place().stream, [&] {
    use_and_drop();
    std::thread(use_and_drop).join();
    runtime().fill(target.view().data, 0, 4, place().stream);
  })();
  EXPECT_EQ(target.download(), std::vector{0.0F});
}

TEST_P(RuntimeTest, WorksAfterRunningOutOfMemory) {
  EXPECT_TRUE(error_of([] { runtime().allocate(std::size_t{1} << 60); }).starts_with("OutOfMemoryError: "));
  const std::vector<float> values{1, 2};
  EXPECT_EQ(DeviceTensor(place(), DType::float32, {2}, values).download(), values);
}

INSTANTIATE_TEST_SUITE_P(, RuntimeTest, ::testing::Values(Backend{Device::cpu()}, Backend{Device::cuda()}),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; });

}  // namespace
}  // namespace halfbyte::test
