// Runs an AWQ layer from this program's own buffers, then builds a small decoder from named tensors.
// Both use a GPU if there is one.
#include <halfbyte/layouts.h>
#include <halfbyte/linear.h>
#include <halfbyte/model.h>

#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

using namespace halfbyte;

namespace {

constexpr std::int64_t kSize = 128;  // Of every axis, and of a group.
using Halves = std::vector<std::uint16_t>;
constexpr std::uint16_t kOne = 0x3C00;  // In float16.
constexpr std::uint16_t kHalf = 0x3800;
constexpr std::uint16_t kSixtyFour = 0x5400;

/// Every weight is (9 - 8) * 0.5. Real buffers would come from a safetensors file.
QuantizedMatrix awq_weights() {
  const std::vector<std::uint32_t> qweight(kSize * kSize / 8, 0x99999999);
  const std::vector<std::uint32_t> qzeros(kSize / 8, 0x88888888);
  const Halves scales(kSize, kHalf);
  return unpack(AwqTensors{.qweight = {qweight.data(), DType::int32, {kSize, kSize / 8}},
                           .qzeros = {qzeros.data(), DType::int32, {1, kSize / 8}},
                           .scales = {scales.data(), DType::float16, {1, kSize}},
                           .group_size = kSize});
}

TensorView row(void* data, Device device) { return {data, DType::float16, {1, kSize}, device}; }

#ifdef WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void run_on_own_stream(const Linear& layer, const Halves& x, Halves& y) {
  const std::size_t bytes = kSize * sizeof(std::uint16_t);
  cudaStream_t stream = nullptr;
  std::uint16_t* buffer = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMallocAsync(&buffer, 2 * bytes, stream));
  check(cudaMemcpyAsync(buffer, x.data(), bytes, cudaMemcpyDefault, stream));
  layer.run(row(buffer, layer.device()), row(buffer + kSize, layer.device()), Stream{stream});
  check(cudaMemcpyAsync(y.data(), buffer + kSize, bytes, cudaMemcpyDefault, stream));
  check(cudaFreeAsync(buffer, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
}
#endif

void run_layer(Device device) {
  const Linear layer(awq_weights(), /*bias=*/{}, {.device = device, .activations = Activations::floating});
  Halves x(kSize, kOne);
  Halves y(kSize);
  if (device == Device::cpu()) layer.run(row(x.data(), device), row(y.data(), device));
#ifdef WITH_CUDA
  if (device != Device::cpu()) run_on_own_stream(layer, x, y);
#endif
  if (y != Halves(kSize, kSixtyFour)) throw std::runtime_error("the layer's outputs are not 128 * 0.5");
  std::cout << "The layer ran " << layer.kernel(1) << " on " << to_string(device) << ".\n";
}

/// A model that counts: token t is channel t, its block adds nothing, and its head maps channel t to t + 1.
void run_decoder(Device device) {
  const std::vector<float> ones(kSize, 1.0F);
  const std::vector<float> zeros(kSize * kSize);
  std::vector<float> embedding = zeros;
  std::vector<float> head = zeros;
  for (std::int64_t token = 0; token < kSize; ++token) {
    embedding[token * kSize + token] = 1;
    head[(token + 1) % kSize * kSize + token] = 1;
  }
  const auto matrix = [](const std::vector<float>& values) {
    return DenseWeight{{values.data(), DType::float32, {kSize, kSize}}};
  };
  const DenseWeight norm{{ones.data(), DType::float32, {kSize}}};

  std::map<std::string, Weight> weights{
      {"model.embed_tokens", matrix(embedding)}, {"model.norm", norm}, {"lm_head", matrix(head)}};
  const std::string block = "model.layers.0.";
  for (const char* name : {"input_layernorm", "post_attention_layernorm"}) weights[block + name] = norm;
  for (const char* name : {"self_attn.o_proj", "mlp.down_proj"}) weights[block + name] = matrix(zeros);
  for (const char* name :
       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"}) {
    weights[block + name] = awq_weights();
  }
  const auto read = [&](const std::string& name) -> std::optional<Weight> {
    const auto found = weights.find(name.substr(0, name.rfind(".weight")));
    return found == weights.end() ? std::nullopt : std::optional(found->second);
  };

  const DecoderConfig config{.vocabulary_size = kSize,
                             .hidden_size = kSize,
                             .intermediate_size = kSize,
                             .layers = 1,
                             .query_heads = 2,
                             .kv_heads = 2,
                             .head_size = 64,
                             .max_context = 256};
  const Model model(config, read, {.device = device});
  const auto tokens = model.generate({{.prompt = {1, 2, 3}, .max_tokens = 4}}).front();
  if (tokens != std::vector<std::int32_t>{4, 5, 6, 7}) throw std::runtime_error("the model did not count");
  std::cout << "After 1 2 3 the model said";
  for (const std::int32_t token : tokens) std::cout << ' ' << token;
  std::cout << ".\n";
}

}  // namespace

int main() {
  try {
    const Device device = cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
    run_layer(device);
    run_decoder(device);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
