#pragma once

#include "core/penalty_call.h"

namespace halfbyte::cuda {

/// The call has been checked and has at least one penalty.
void penalize(const PenaltyCall& call);

}  // namespace halfbyte::cuda
