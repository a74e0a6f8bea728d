#include "support/backends.h"

namespace halfbyte::test {

std::ostream& operator<<(std::ostream& out, const Backend& backend) {
  return out << (backend.isa ? name_of(*backend.isa) : "cuda") << (backend.int8 ? "_int8_" : "_")
             << to_string(backend.dtype);
}

std::vector<Backend> untyped_backends() {
  std::vector<Backend> backends{{Device::cuda(), std::nullopt, DType::float16}};
  for (const cpu::Isa isa : cpu::available_isas()) backends.push_back({Device::cpu(), isa});
  return backends;
}

std::vector<Backend> float_backends() {
  std::vector<Backend> backends;
  for (const Backend& backend : untyped_backends()) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      if (dtype == DType::float32 && !backend.isa) continue;
      backends.push_back({backend.device, backend.isa, dtype});
    }
  }
  return backends;
}

std::vector<Backend> linear_backends() {
  std::vector<Backend> backends = float_backends();
  for (const cpu::Isa isa : cpu::available_isas()) {
    backends.push_back({Device::cpu(), isa, DType::float32, true});
  }
  // Both compute types share their conversions, so one instruction set is enough for these.
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    backends.push_back({Device::cpu(), cpu::best_isa(), dtype, true});
  }
  return backends;
}

void BackendTest::SetUp() {
  if (on_gpu() && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  stream_ = runtime().create_stream();
}

}  // namespace halfbyte::test
