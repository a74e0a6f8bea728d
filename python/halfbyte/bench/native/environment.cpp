#include "bench/native/environment.h"

#include "core/check.h"
#include "device/cpu/threads.h"

#if HALFBYTE_CUDA
#include "device/cuda/runtime.h"
#endif

namespace halfbyte::bench {

std::map<std::string, std::string> environment() {
  std::map<std::string, std::string> facts{{"compiler", HALFBYTE_COMPILER},
                                           {"cpu_threads", concat(cpu::thread_count())}};
#if HALFBYTE_CUDA
  const auto text = [](int version) { return concat(version / 1000, ".", version % 1000 / 10); };
  facts["cuda_toolkit"] = text(CUDART_VERSION);
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) facts["cuda_driver"] = text(driver);
#endif
  return facts;
}

}  // namespace halfbyte::bench
