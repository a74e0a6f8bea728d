// The workspace of a call holds what fc1 hands to fc2, and after that the layers' own workspace.
#include <algorithm>

#include "core/arena.h"
#include "core/tensor_checks.h"
#include "core/workspace.h"
#include "halfbyte/svdq.h"

namespace halfbyte {
namespace {

struct HandOver {
  HandOver(const SvdqLinear& fc2, std::int64_t rows, DType dtype, Arena& arena) {
    const auto take = [&](DType type, std::int64_t columns) { return arena.take(type, {rows, columns}); };
    const std::int64_t width = fc2.in_features();
    const std::optional<ActivationQuantizer> quantizer = fc2.quantizer();
    if (!quantizer || fc2.activations() != Activations::int4) {
      hidden = take(dtype, width);
      return;
    }
    const CodeType type = quantizer->type;
    codes = {type, take(DType::uint8, code_bytes_of(type, width)),
             take(DType::float32, groups_of(type, width)),
             fc2.rank() > 0 ? take(DType::float32, fc2.rank()) : TensorView()};
    epilogue.stage = Requantization{*quantizer, codes};
  }

  Epilogue epilogue{Nonlinearity::gelu};
  TensorView hidden;
  ActivationCodes codes;
};

}  // namespace

SvdqMlp::SvdqMlp(SvdqLinear fc1, SvdqLinear fc2) : fc1_(std::move(fc1)), fc2_(std::move(fc2)) {
  if (fc2_.in_features() != fc1_.out_features()) {
    fail("fc2: expected ", fc1_.out_features(), " inputs, found ", fc2_.in_features());
  }
  if (fc2_.device() != fc1_.device() || fc2_.dtype() != fc1_.dtype()) {
    fail("fc2: expected ", to_string(fc1_.dtype()), " on ", to_string(fc1_.device()), ", found ",
         to_string(fc2_.dtype()), " on ", to_string(fc2_.device()));
  }
}

std::size_t SvdqMlp::workspace_bytes(std::int64_t rows, const AdaptiveNorm& norm) const {
  const DType widest = fc1_.device().kind == DeviceKind::cpu ? DType::float32 : fc1_.dtype();
  Arena counter(nullptr, fc2_.device());
  const HandOver hand_over(fc2_, ops::checked_rows(rows), widest, counter);
  return counter.used_bytes() +
         std::max(fc1_.workspace_bytes(rows, hand_over.epilogue, norm), fc2_.workspace_bytes(rows));
}

void SvdqMlp::run(const TensorView& x, const TensorView& y, Stream stream, Workspace workspace,
                  const AdaptiveNorm& norm, const TensorView& residual,
                  const TensorView& residual_gate) const {
  const Device device = fc1_.device();
  ops::check_matrix("x", x, {kAnySize, fc1_.in_features()}, x.dtype, device);
  ops::check_activation_dtype("x", x, device);
  const std::int64_t rows = x.shape[0];
  ops::check_matrix("y", y, {rows, fc2_.out_features()}, y.dtype == DType::float32 ? y.dtype : x.dtype,
                    device);
  ops::check_workspace(workspace);
  if (rows == 0) return;

  const std::size_t needed = workspace_bytes(rows, norm);
  const std::shared_ptr<void> memory = ops::borrow_workspace(workspace, needed, device, stream);
  Arena arena(memory.get(), device);
  const HandOver hand_over(fc2_, rows, x.dtype, arena);
  const Workspace rest{arena.take(0), needed - arena.used_bytes()};
  fc1_.run(x, hand_over.hidden, hand_over.epilogue, stream, rest, norm);
  const Epilogue last{.residual = residual, .residual_gate = residual_gate};
  if (hand_over.hidden) {
    fc2_.run(hand_over.hidden, y, last, stream, rest);
  } else {
    fc2_.run(hand_over.codes, y, last, stream, rest);
  }
}

}  // namespace halfbyte
