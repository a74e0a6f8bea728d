#pragma once

#include "core/penalty_call.h"

namespace halfbyte::ops {

/// Checks its arguments and runs on their device.
void penalize(const PenaltyCall& call);

}  // namespace halfbyte::ops
