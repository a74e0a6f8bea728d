#include "core/check.h"
#include "cuda/attention/arguments.h"

namespace halfbyte::cuda {

void attention(const AttentionCall& call) {
  constexpr std::int64_t kMaxSequences = 65535;  // A grid's y and z.
  if (call.lengths.shape[0] > kMaxSequences) {
    fail("lengths: expected at most ", kMaxSequences, " sequences on a GPU, found ", call.lengths.shape[0]);
  }
  for (const auto& [name, tensor] : {std::pair{"qkv", &call.qkv},
                                     {"out", &call.out},
                                     {"key_pages", &call.key_pages},
                                     {"value_pages", &call.value_pages}}) {
    if (reinterpret_cast<std::uintptr_t>(tensor->data) % 16 != 0)
      fail(name, ": expected an address that is a multiple of 16, found ", tensor->data);
  }
  if (call.max_new_tokens == 1 && !call.batch_invariant) {
    decode_attention(call);
  } else {
    prefill_attention(call);
  }
}

}  // namespace halfbyte::cuda
