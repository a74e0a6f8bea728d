// RWKV-7's state update. halfbyte/rwkv_ops.h has the arguments.
#pragma once

#include "device/dispatch.h"
#include "ops/sequences.h"

namespace halfbyte {

namespace rwkv {
inline constexpr float kDecayLimit = 0.60653066F;  ///< exp(-1/2)
inline constexpr float kLeastKeyNorm = 1e-12F;
inline constexpr int kHeadStateSize = kHeadSize * kHeadSize;
}  // namespace rwkv

HALFBYTE_DECLARE_KERNELS(void update_state(const rwkv::StateUpdateCall& call);
                         std::size_t state_update_workspace_bytes(Device device, std::int64_t rows,
                                                                  std::int64_t channels);)

}  // namespace halfbyte
