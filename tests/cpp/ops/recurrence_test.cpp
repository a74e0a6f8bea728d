// RWKV-7's state update.
#include "ops/recurrence/recurrence.h"
#include "ops/recurrence/cuda/kernels.h"
#include "ops/recurrence/reference.h"
#include "ops/rwkv_fixture.h"

namespace halfbyte::test {
namespace {

class RwkvStateTest : public RwkvTest {
 protected:
  rwkv::StateUpdateCall random_update(std::int64_t rows, std::int64_t heads, std::int64_t slots,
                                      DType state_type) {
    const std::int64_t width = heads * rwkv::kHeadSize;
    rwkv::StateUpdateCall call;
    for (TensorView* input :
         {&call.receptance, &call.decay, &call.key, &call.value, &call.rate, &call.gate}) {
      *input = random(dtype(), {rows, width}, 1.5F, {.row_gap = 8});
    }
    for (TensorView* parameter :
         {&call.a0, &call.k_k, &call.k_a, &call.r_k, &call.norm_weight, &call.norm_bias}) {
      *parameter = random(DType::float32, {width});
    }
    call.w0 = random(DType::float32, {width}, 5, {}, -2);
    call.state = random(state_type, {slots, heads * rwkv::kHeadStateSize}, 1, {.row_gap = 16});
    call.state.rank = 4;
    call.state.shape = {slots, heads, rwkv::kHeadSize, rwkv::kHeadSize};
    call.state.strides = {call.state.strides[0], rwkv::kHeadStateSize, rwkv::kHeadSize, 1};
    call.out = blank(dtype(), {rows, width}, {.row_gap = 16});
    return call;
  }

  void check_update(rwkv::StateUpdateCall call) {
    SCOPED_TRACE(concat(call.batch.sequences, " sequences, shape ", shape_text(call.out)));
    RUN_RWKV_OPERATOR(update_state, call);
    const TensorView state = call.state;
    host(call.receptance, call.decay, call.key, call.value, call.rate, call.gate, call.w0, call.a0, call.k_k,
         call.k_a, call.r_k, call.norm_weight, call.norm_bias, call.state, call.initial_state);
    host_batch(call.batch);
    const reference::Updated expected = reference::update_state(call);
    if (call.chunked) {
      expect_chunked(call.out, expected.out, call.out.shape[0]);
      return expect_chunked(state, expected.state, call.out.shape[0]);
    }
    expect_near(call.out, expected.out, kFloatNoise);
    expect_near(state, expected.state, kFloatNoise);
  }
};

TEST_P(RwkvStateTest, SmallStateUpdatesKeepSequencesApart) {
  for (const Counts& counts : {Counts{1, 1, 1}, Counts{3, 1, 2}, Counts{35, 16, 1, 17}}) {
    for (const DType state_type : {DType::float32, DType::float16}) {
      rwkv::StateUpdateCall call = random_update(std::accumulate(counts.begin(), counts.end(), 0), 2,
                                                 std::ssize(counts) + 1, state_type);
      call.batch = ragged(counts);
      if (state_type == DType::float32) call.initial_state = random(DType::float32, {2, 64, 64});
      check_update(call);
    }
  }
}

TEST_P(RwkvStateTest, SmallStateUpdatesWithHeadsWholeAndDivided) {
  const int multiprocessors = on_gpu() ? gpu_info(place().device).multiprocessors : 4;
  for (const int blocks : {1, 2, 4}) {
    const int heads = multiprocessors / blocks + (blocks == 1 ? 1 : 0);
    EXPECT_EQ(cuda::blocks_per_head(37, 1, heads, {.multiprocessors = multiprocessors}), blocks);
    check_update(random_update(37, heads, 1, DType::float32));
  }
  rwkv::StateUpdateCall call = random_update(70, 1, 3, DType::float16);
  call.batch = ragged({3, 67});
  check_update(call);
}

TEST_P(RwkvStateTest, SmallChunkedUpdatesOfAnyLengths) {
  for (const DType state_type : {DType::float32, DType::float16}) {
    rwkv::StateUpdateCall call = random_update(199, 2, 5, state_type);
    call.batch = ragged({149, 33, 1, 16});
    call.chunked = true;
    if (state_type == DType::float32) call.initial_state = random(DType::float32, {2, 64, 64});
    check_update(call);
  }
}

TEST_P(RwkvStateTest, SmallChunkedUpdatesWithLargeKeysAndTheSteepestDecay) {
  rwkv::StateUpdateCall call = random_update(40, 1, 1, DType::float32);
  call.key = random(dtype(), {40, 64}, 2000);
  call.r_k = random(DType::float32, {64}, 1e-3F);
  call.w0 = random(DType::float32, {64}, 0, {}, 20);
  call.chunked = true;
  check_update(call);
}

TEST_P(RwkvStateTest, ChunkedUpdatesOfOneRepeatedToken) {
  rwkv::StateUpdateCall call = random_update(3000, 2, 1, DType::float32);
  for (TensorView* input : {&call.receptance, &call.decay, &call.key, &call.value, &call.rate, &call.gate})
    *input = repeated(*input);
  call.receptance = call.key;  // Otherwise some token's y cancels, and its norm leaves only the roundings.
  call.a0 = random(DType::float32, {128}, 1, {}, 4);
  call.chunked = true;
  check_update(call);
}

TEST_P(RwkvStateTest, SmallKeysOfZeroLeaveTheStateFinite) {
  rwkv::StateUpdateCall call = random_update(2, 1, 1, DType::float32);
  call.key = random(dtype(), {2, 64}, 0);
  check_update(call);
}

// The first state is not symmetric, so a kernel that took its axes the other way round would fail.
TEST_P(RwkvStateTest, SmallPrefillAndStepsAgreeBitForBit) {
  constexpr int kTokens = 40;
  const rwkv::StateUpdateCall whole = random_update(kTokens, 2, 1, DType::float32);
  check_update(whole);
  const std::vector<float> out = owner(whole.out).download();
  const std::vector<float> state = owner(whole.state).download();
  for (const int step : {1, 7}) {
    owner(whole.out).reset();
    owner(whole.state).reset();
    for (int first = 0; first < kTokens; first += step) {
      rwkv::StateUpdateCall c = whole;
      for (TensorView* rows : {&c.receptance, &c.decay, &c.key, &c.value, &c.rate, &c.gate, &c.out}) {
        *rows = rows->slice(0, first, std::min(step, kTokens - first));
      }
      RUN_RWKV_OPERATOR(update_state, c);
    }
    EXPECT_TRUE(same_bits(owner(whole.out).download(), out));
    EXPECT_TRUE(same_bits(owner(whole.state).download(), state));
  }
}

TEST_P(RwkvStateTest, SmallWrongArgumentsAreNamed) {
  const rwkv::StateUpdateCall good = random_update(4, 1, 2, DType::float32);
  const auto refusal = [&](const std::function<void(rwkv::StateUpdateCall&)>& spoil) {
    rwkv::StateUpdateCall call = good;
    spoil(call);
    return error_of([&] { rwkv::update_state(call); });
  };
  EXPECT_EQ(refusal([](auto& c) { c.out = c.gate; }),
            "ArgumentError: out: expected memory of its own, found an overlap with gate");
  EXPECT_EQ(refusal([](auto& c) { c.receptance.shape[1] = 32; }),
            "ArgumentError: receptance: expected whole heads of 64, found 32 channels");
  EXPECT_EQ(refusal([](auto& c) { c.state.dtype = DType::bfloat16; }),
            "ArgumentError: state: expected float32 or float16, found bfloat16");
  EXPECT_EQ(
      refusal([](auto& c) { c.batch.sequences = 4; }),
      "ArgumentError: sequences: expected at least 1, and no more than the 4 rows or the 2 slots, found 4");
  if (on_gpu()) return;
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, integers({0, 4, 4})};
            }),
            "ArgumentError: token_starts: expected rising values, found 4 before 4");
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, {}, integers({1, 1})};
            }),
            "ArgumentError: slots: expected each at most once, found 1 twice");
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, {}, integers({0, 2})};
            }),
            "ArgumentError: slots: expected 0 to 1, found 2");
}

HALFBYTE_INSTANTIATE(RwkvStateTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
