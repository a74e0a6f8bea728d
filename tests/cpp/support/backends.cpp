#include "support/backends.h"

namespace halfbyte::test {

std::ostream& operator<<(std::ostream& out, const Backend& backend) {
  return out << (backend.cpu_kernels != nullptr ? backend.cpu_kernels->name : "cuda")
             << (backend.int8 ? "_int8_" : "_") << to_string(backend.dtype);
}

std::vector<Backend> untyped_backends() {
  std::vector<Backend> backends{{Device::cuda(), nullptr, DType::float16}};
  for (const cpu::Kernels* kernels : cpu::available_kernels()) backends.push_back({Device::cpu(), kernels});
  return backends;
}

std::vector<Backend> float_backends() {
  std::vector<Backend> backends;
  for (const Backend& backend : untyped_backends()) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      if (dtype == DType::float32 && backend.cpu_kernels == nullptr) continue;
      backends.push_back({backend.device, backend.cpu_kernels, dtype});
    }
  }
  return backends;
}

std::vector<Backend> linear_backends() {
  std::vector<Backend> backends = float_backends();
  for (const cpu::Kernels* kernels : cpu::available_kernels()) {
    backends.push_back({Device::cpu(), kernels, DType::float32, true});
  }
  // Both routes share their conversions, so one instruction set is enough for these.
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    backends.push_back({Device::cpu(), &cpu::best_kernels(), dtype, true});
  }
  return backends;
}

void BackendTest::SetUp() {
  if (on_gpu() && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  stream_ = runtime().create_stream();
}

}  // namespace halfbyte::test
