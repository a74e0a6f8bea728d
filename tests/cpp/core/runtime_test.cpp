#include "core/runtime.h"

#include "support/backends.h"
#include "support/expectations.h"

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

TEST_P(RuntimeTest, WorksAfterRunningOutOfMemory) {
  EXPECT_TRUE(error_of([] { runtime().allocate(std::size_t{1} << 60); }).starts_with("OutOfMemoryError: "));
  const std::vector<float> values{1, 2};
  EXPECT_EQ(DeviceTensor(place(), DType::float32, {2}, values).download(), values);
}

INSTANTIATE_TEST_SUITE_P(, RuntimeTest, ::testing::Values(Backend{Device::cpu()}, Backend{Device::cuda()}),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; });

}  // namespace
}  // namespace halfbyte::test
