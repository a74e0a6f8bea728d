#include "core/floats.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/arithmetic.h"

namespace halfbyte {
namespace {

struct Format {
  const char* name;
  int fraction_bits;
  int bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  unsigned infinity() const { return 0x7FFFU >> fraction_bits << fraction_bits; }

  /// By the definition. Infinity's bits give the power of two that would come next.
  double magnitude(unsigned bits) const {
    const int exponent = static_cast<int>(bits >> fraction_bits);
    const unsigned fraction = bits & ((1U << fraction_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1U << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr std::array kFormats{Format{"float16", 10, 15, from_float16, to_float16},
                              Format{"bfloat16", 7, 127, from_bfloat16, to_bfloat16}};

TEST(Floats, EveryFiniteValueWidensExactlyAndComesBack) {
  for (const Format& format : kFormats) {
    for (unsigned bits = 0; bits < format.infinity(); ++bits) {
      ASSERT_EQ(format.widen(bits), format.magnitude(bits)) << format.name << ' ' << bits;
      ASSERT_EQ(format.widen(bits | 0x8000), -format.magnitude(bits)) << format.name << ' ' << bits;
      ASSERT_EQ(format.narrow(format.widen(bits)), bits) << format.name;
      ASSERT_EQ(format.narrow(format.widen(bits | 0x8000)), bits | 0x8000) << format.name;
    }
  }
}

TEST(Floats, EveryBoundaryRoundsToNearestEven) {
  for (const Format& format : kFormats) {
    for (unsigned low = 0; low < format.infinity(); ++low) {
      const auto middle = static_cast<float>((format.magnitude(low) + format.magnitude(low + 1)) / 2);
      ASSERT_EQ(format.narrow(std::nextafter(middle, 0.0F)), low) << format.name;
      ASSERT_EQ(format.narrow(middle), low + low % 2) << format.name;
      ASSERT_EQ(format.narrow(-middle), (low + low % 2) | 0x8000) << format.name;
      ASSERT_EQ(format.narrow(std::nextafter(middle, INFINITY)), low + 1) << format.name;
    }
  }
}

TEST(Floats, InfinitiesAndNansSurvive) {
  for (const Format& format : kFormats) {
    EXPECT_EQ(format.widen(format.infinity()), INFINITY);
    EXPECT_EQ(format.widen(format.narrow(-INFINITY)), -INFINITY);
    for (unsigned bits = format.infinity() + 1; bits < 0x8000; ++bits) {
      ASSERT_TRUE(std::isnan(format.widen(bits)) && std::isnan(format.widen(bits | 0x8000))) << bits;
    }
    for (const std::uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(nan))))) << nan;
    }
  }
}

TEST(Arithmetic, RoundsUp) {
  EXPECT_EQ(ceil_div(0, 8), 0);
  EXPECT_EQ(ceil_div(17, 8), 3);
  EXPECT_EQ(round_up(16, 8), 16);
  EXPECT_EQ(round_up((std::int64_t{1} << 32) + 1, 8), (std::int64_t{1} << 32) + 8);
}

// Sampled text depends on these values, so they must not change.
TEST(Arithmetic, RandomBitsAreSplitMix64) {
  EXPECT_EQ(random_bits(0, 0), 0xE220A8397B1DCDAFULL);
  EXPECT_EQ(random_bits(0, 1), 0x6E789E6AA1B965F4ULL);
  EXPECT_NEAR(random_unit(0, 0), 0xE220A839 * 0x1p-32, 0x1p-23);
}

}  // namespace
}  // namespace halfbyte
