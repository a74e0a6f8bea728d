#include "ops/moe/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace halfbyte::reference {

std::vector<double> FloatProjection::operator()(std::span<const double> x) const {
  std::vector<double> y(weight.size() / x.size());
  for (std::size_t n = 0; n < y.size(); ++n)
    y[n] = std::inner_product(x.begin(), x.end(), &weight[n * x.size()], bias.empty() ? 0.0 : bias[n]);
  return y;
}

std::vector<double> FloatExpert::operator()(std::span<const double> x) const {
  std::vector<double> inner = gate(x);
  std::ranges::transform(inner, up(x), inner.begin(),
                         [](double g, double u) { return g / (1 + std::exp(-g)) * u; });
  return down(inner);
}

std::vector<ChosenExpert> route(std::span<const double> logits, const ExpertsConfig& config) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int expert) { return logits[expert]; });
  const auto share = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
  double total = 0;
  for (int rank = 0; rank < (config.normalize ? config.top_k : config.experts); ++rank) total += share(rank);
  std::vector<ChosenExpert> chosen(config.top_k);
  for (int rank = 0; rank < config.top_k; ++rank) chosen[rank] = {order[rank], share(rank) / total};
  return chosen;
}

}  // namespace halfbyte::reference
