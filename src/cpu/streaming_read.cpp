#include "cpu/streaming_read.h"

#include <atomic>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace halfbyte::cpu {

std::uint8_t streaming_read(const void* data, std::size_t bytes) {
  constexpr int kLineBytes = 64;
  const auto* memory = static_cast<const std::byte*>(data);
  const auto lines = static_cast<std::int64_t>(bytes / kLineBytes);
  std::atomic<std::uint32_t> words = 0;
  parallel_for(lines, 6, [&](std::int64_t begin, std::int64_t end) {
    words ^= best_kernels().read_lines(memory + begin * kLineBytes, end - begin);
  });
  std::uint32_t result = words;
  for (std::size_t i = lines * kLineBytes; i < bytes; ++i)
    result ^= std::to_integer<std::uint32_t>(memory[i]);
  return static_cast<std::uint8_t>(result ^ (result >> 8) ^ (result >> 16) ^ (result >> 24));
}

}  // namespace halfbyte::cpu
