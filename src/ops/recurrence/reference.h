#pragma once

#include "halfbyte/rwkv_ops.h"
#include "ops/recurrence/delta_net.h"
#include "ops/reference.h"

namespace halfbyte::reference {

struct Updated {
  std::vector<double> out;
  std::vector<double> state;  ///< All slots.
};
Updated update_state(const rwkv::StateUpdateCall& call);

/// Takes all rows as one sequence from its start, and reads neither the batch nor the state.
Values delta_net(const DeltaNetCall& call);

}  // namespace halfbyte::reference
