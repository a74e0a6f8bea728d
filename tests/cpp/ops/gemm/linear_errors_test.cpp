// A wrong argument is a typed error that names it, and the next valid call works.
#include "bench/native/random_weights.h"
#include "core/check.h"
#include "ops/gemm/linear_fixture.h"
#include "support/formats.h"

namespace halfbyte::test {
namespace {

TEST_P(LinearTest, RefusesWrongCalls) {
  const Layer layer = make_layer({40, 64, Element::int4, 32});
  const Problem problem(layer, {.rows = 3, .norm = true, .combine = Combine::residual}, place(), dtype());
  const auto refusal = [&](void (*spoil)(GemmCall&)) {
    GemmCall call = problem.call();
    spoil(call);
    return error_of([&] { layer.packed->run(call); });
  };
  const std::string type = to_string(dtype());
  const std::vector<std::pair<void (*)(GemmCall&), std::string>> cases{
      {[](GemmCall& c) { c.x.shape[1] = 63; }, "x: expected shape [any, 64], found [3, 63]"},
      {[](GemmCall& c) { c.x = {}; }, "x: expected shape [any, 64], found []"},
      {[](GemmCall& c) { c.x.data = nullptr; }, "x: expected data, found a null pointer"},
      {[](GemmCall& c) { c.x.strides[1] = 2; }, "x: expected contiguous rows, found a column stride of 2"},
      {[](GemmCall& c) { c.x.dtype = DType::int32; },
       concat("x: expected ", on_gpu() ? "" : "float32 or ", "float16 or bfloat16, found int32")},
      {[](GemmCall& c) { c.x.device = Device::cuda(7); },
       concat("x: expected a tensor on ", to_string(place().device), ", found one on cuda:7")},
      {[](GemmCall& c) { c.x.data = static_cast<char*>(c.x.data) + 1; },
       concat("x: expected an address that is a multiple of ", size_of(dtype()), ", found a remainder of 1")},
      {[](GemmCall& c) { c.y.shape[0] = 2; }, "y: expected shape [3, 40], found [2, 40]"},
      {[](GemmCall& c) { c.y.dtype = DType::int8; }, concat("y: expected ", type, ", found int8")},
      {[](GemmCall& c) { c.y.strides[0] = 39; }, "y: expected a row stride of at least 40, found 39"},
      {[](GemmCall& c) { c.y.data = c.x.slice(0, 2, 1).data; },
       "y: expected memory of its own, found an overlap with x"},
      {[](GemmCall& c) { c.epilogue.residual.shape[0] = 2; },
       "residual: expected shape [3, 40], found [2, 40]"},
      {[](GemmCall& c) { c.epilogue.residual.data = c.y.slice(1, 1, 1).data; },
       "y: expected memory of its own, found an overlap with residual"},
      {[](GemmCall& c) { c.epilogue = {Nonlinearity::swiglu}; }, "y: expected shape [3, 20], found [3, 40]"},
      {[](GemmCall& c) { c.epilogue.row_scales = c.norm_weight; },
       "row_scales: expected shape [3], found [64]"},
      {[](GemmCall& c) { c.row_starts = c.norm_weight; },
       "row_starts: expected no tensor in a layer of one matrix, found shape [64]"},
      {[](GemmCall& c) { c.norm_weight.shape[0] = 32; }, "norm_weight: expected shape [64], found [32]"},
      {[](GemmCall& c) { c.norm_weight.dtype = DType::float16; },
       "norm_weight: expected float32, found float16"},
      {[](GemmCall& c) {
         c.workspace = {c.x.slice(1, 32 / size_of(c.x.dtype), 1).data, 64};
       },
       "workspace: expected an address that is a multiple of 256, found a remainder of 32"},
  };
  for (const auto& [spoil, message] : cases) EXPECT_EQ(refusal(spoil), "ArgumentError: " + message);

  EXPECT_EQ(refusal([](GemmCall& c) { c.epilogue.nonlinearity = Nonlinearity::swiglu; }),
            "UnsupportedError: epilogue: a call has at most one of swiglu, a gate and a residual");
  EXPECT_EQ(refusal([](GemmCall& c) { c.epilogue.nonlinearity = Nonlinearity::gelu; }),
            "UnsupportedError: epilogue: a weight-only layer has no stage, and no nonlinearity but swiglu");

  const std::string unknown = error_of([&] { layer.packed->run(problem.call(), "fastest"); });
  EXPECT_TRUE(unknown.starts_with("ArgumentError: kernel: ") && unknown.find("fastest") != std::string::npos)
      << unknown;
  if (on_gpu()) {
    EXPECT_EQ(refusal([](GemmCall& c) { c.x.dtype = DType::float32; }),
              "ArgumentError: x: expected float16 or bfloat16, found float32");
  }
  EXPECT_TRUE(same_bits(problem.y.download(), problem.y.initial()));
  problem.check({layer.packed->kernel(3)});
}

TEST_P(LinearTest, RefusesAWorkspaceThatIsTooShort) {
  const Layer layer = make_layer({40, 512, Element::int4, 32});
  if (!on_gpu()) {
    EXPECT_EQ(layer.packed->workspace_bytes(300, Problem(layer, {.norm = true}, place(), dtype()).call()),
              0U);
    return;
  }
  const Problem problem(layer, {.rows = 300, .norm = true, .workspace = true}, place(), dtype());
  GemmCall call = problem.call();
  call.workspace.bytes = 256;
  const std::string error = error_of([&] { layer.packed->run(call); });
  EXPECT_TRUE(error.starts_with("ArgumentError: workspace: ")) << error;
}

TEST(LinearErrors, WrongWeights) {
  const QuantizedMatrix good = reference::random_matrix({7, 64, Element::int4, 32}, 1);
  QuantizedMatrix bad = good;
  bad.scales.pop_back();
  EXPECT_EQ(error_of([&] { Linear(bad, {}); }), "ArgumentError: scales: expected 7 x 2 values, found 13");

  std::vector<float> memory(7 * 64);
  const auto floats = [&](std::initializer_list<std::int64_t> shape, DType dtype = DType::float32) {
    return TensorView(memory.data(), dtype, shape);
  };
  EXPECT_EQ(error_of([&] { Linear(good, floats({8})); }),
            "ArgumentError: bias: expected shape [7], found [8]");
  EXPECT_EQ(error_of([&] { ops::pack_linear(good, memory, {}); }),
            "ArgumentError: bias: expected shape [7], found [448]");
  EXPECT_EQ(error_of([&] {
              ops::pack_dense_linear(floats({7, 64}, DType::int8), {}, DType::float16, {});
            }),
            "ArgumentError: weight: expected float32 or float16 or bfloat16, found int8");
  EXPECT_EQ(error_of([&] {
              reference::random_linear({7, 64, Element::e2m1, 16, ZeroKind::integer}, 1, {});
            }),
            "ArgumentError: format: expected no zeros, offsets or int8_inputs with FP4 weights");
  EXPECT_EQ(error_of([&] {
              ops::plan_linear({7, 64, Element::int4, 0}, 1, {});
            }),
            "ArgumentError: group_size: expected 1 to 16777216, found 0");

  const ops::LinearPtr layer = ops::pack_linear(good, {}, {});
  EXPECT_EQ(error_of([&] {
              layer->dequantize(floats({64, 7}));
            }),
            "ArgumentError: weight: expected shape [7, 64], found [64, 7]");
  EXPECT_EQ(error_of([&] {
              layer->run({.x = floats({1, 64}), .epilogue = {Nonlinearity::swiglu}});
            }),
            "ArgumentError: out_features: expected a multiple of 2 for a GLU, found 7");
}

TEST(LinearErrors, WrongOptions) {
  const QuantizedMatrix matrix = reference::random_matrix({8, 64, Element::int4, 32}, 1);
  const auto refusal = [&](const LinearOptions& options) {
    return error_of([&] { Linear(matrix, {}, options); });
  };
  EXPECT_EQ(refusal({Device::cuda(), Activations::int8}),
            "UnsupportedError: activations: int8 runs only on the CPU, not on cuda:0");
  EXPECT_TRUE(refusal({Device::cuda(99)}).starts_with("DeviceError: cuda:99 is not available: "));
  EXPECT_TRUE(refusal({.activations = Activations::floating, .kernel = "portable_int8"})
                  .ends_with("portable_float, found 'portable_int8'"));
}

TEST(LinearChoice, TheCpuTakesItsWidestInstructionSet) {
  const std::string best = name_of(cpu::best_isa());
  const auto kernel = [](int bits, Activations activations) {
    return ops::plan_linear({8, 64, element_of(bits), 32}, 1, {.activations = activations}).kernel;
  };
  EXPECT_EQ(kernel(4, Activations::automatic), best + "_int8");
  EXPECT_EQ(kernel(4, Activations::int8), best + "_int8");
  EXPECT_EQ(kernel(4, Activations::floating), best + "_float");
  EXPECT_EQ(kernel(16, Activations::int8), best + "_float");
}

}  // namespace
}  // namespace halfbyte::test
