#pragma once

#include "halfbyte/rwkv_ops.h"
#include "ops/reference.h"

namespace halfbyte::reference {

struct Updated {
  std::vector<double> out;
  std::vector<double> state;  ///< All slots.
};
Updated update_state(const rwkv::StateUpdateCall& call);

}  // namespace halfbyte::reference
