// What each device provides to ops/gemm/linear.h. The arguments have been checked.
#pragma once

#include "ops/gemm/linear.h"
#include "weights/code_reader.h"

#define HALFBYTE_LINEAR_BACKEND                                                   \
  ops::SvdqPtr pack_svdq(const SvdqWeights& weights, const LinearFormat& format,  \
                         const LinearOptions& options);                           \
  ops::LinearPlan plan_weight_only(const LinearFormat& format, std::int64_t rows, \
                                   const LinearOptions& options);                 \
  ops::LinearPlan plan_w8a8(const LinearFormat& format, std::int64_t rows, const LinearOptions& options);

namespace halfbyte {
namespace cpu {
HALFBYTE_LINEAR_BACKEND

ops::LinearPtr pack_weight_only(std::span<const ops::HostMatrix> matrices, const LinearFormat& format,
                                const LinearOptions& options);
}  // namespace cpu
namespace cuda {
HALFBYTE_LINEAR_BACKEND

/// With `codes` there is one matrix, whose codes are read as they are packed.
ops::LinearPtr pack_weight_only(std::span<const ops::HostMatrix> matrices, const LinearFormat& format,
                                const LinearOptions& options, const layouts::CodeReader& codes = {});

/// A layer over memory that holds its packed weights already, as a `WeightStorage` lays them out.
ops::LinearPtr adopt_weight_only(std::shared_ptr<void> memory, const LinearFormat& format,
                                 const LinearOptions& options);
}  // namespace cuda

namespace ops {
/// From `options.allocate`, if there is one.
std::shared_ptr<void> allocate_weights(std::size_t bytes, const LinearOptions& options);
}  // namespace ops
}  // namespace halfbyte
