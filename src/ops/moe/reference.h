// A mixture of experts for one token, in double precision.
#pragma once

#include <span>
#include <vector>

#include "halfbyte/experts.h"

namespace halfbyte::reference {

/// W[N, K], and no bias or N values.
struct FloatProjection {
  std::vector<float> weight;
  std::vector<float> bias;

  std::vector<double> operator()(std::span<const double> x) const;
};

struct FloatExpert {
  FloatProjection gate, up, down;

  std::vector<double> operator()(std::span<const double> x) const;
};

struct ChosenExpert {
  int expert;
  double weight;
};

/// By falling logit.
std::vector<ChosenExpert> route(std::span<const double> logits, const ExpertsConfig& config);

}  // namespace halfbyte::reference
