#include "core/math.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "core/divisor.h"
#include "core/philox.h"

namespace ng {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(FastExp, IsWithinTwoUnitsOfFloat64) {
  for (int step = -860000; step <= 880000; ++step) {
    const float x = static_cast<float>(step) * 1e-4F;
    const double exact = std::exp(static_cast<double>(x));
    ASSERT_NEAR(fast_exp(x), exact, exact * 0x1p-22) << x;
  }
}

TEST(FastExp, SaturatesAndKeepsNan) {
  for (const float x : {100.0F, 1e10F, kFloatMax, kInfinity}) {
    EXPECT_EQ(fast_exp(x), kInfinity) << x;
    EXPECT_EQ(fast_exp(-x), 0.0F) << x;
  }
  EXPECT_EQ(fast_exp(0.0F), 1.0F);
  EXPECT_TRUE(std::isnan(fast_exp(std::nanf(""))));
}

// From the definition: every finite code has its value, and a value between two codes takes the nearer.
template <class T>
void check_format(int mantissa_bits, int bias, uint32_t largest_code) {
  const auto value_of = [&](uint32_t code) {
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const uint32_t significand = code % (1U << mantissa_bits) + (exponent == 0 ? 0 : 1U << mantissa_bits);
    return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (uint32_t code = 0; code < largest_code; ++code) {
    const float low = value_of(code);
    const float high = value_of(code + 1);
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(to_float(from_float<T>(-high)), -high);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, low)).bits, code);
    ASSERT_EQ(from_float<T>(middle).bits, code + code % 2) << "a tie goes to the even code";
    ASSERT_EQ(from_float<T>(std::nextafter(middle, high)).bits, code + 1);
  }
  EXPECT_EQ(to_float(from_float<T>(kFloatMax)), sizeof(T) == 1 ? value_of(largest_code) : kInfinity);
  EXPECT_TRUE(std::isnan(to_float(from_float<T>(std::nanf("")))));
}

TEST(Formats, Float16) { check_format<f16>(10, 15, 0x7BFF); }
TEST(Formats, BFloat16) { check_format<bf16>(7, 127, 0x7F7F); }
TEST(Formats, E4M3) { check_format<e4m3>(3, 7, 0x7E); }
TEST(Formats, E5M2) { check_format<e5m2>(2, 15, 0x7B); }

TEST(Divisor, AgreesWithDivision) {
  constexpr int kMost = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 96, 128, 4095, 4097, (1 << 30) + 1, kMost}) {
    const int last_multiple = kMost / value * value;
    for (const int n : {0, 1, value - 1, value, 123456789, last_multiple - 1, last_multiple, kMost}) {
      EXPECT_EQ(Divisor::of(value).quotient(n), n / value) << n << " / " << value;
      EXPECT_EQ(Divisor::of(value).remainder(n), n % value) << n << " % " << value;
    }
  }
}

// The known answers that were published with the generator.
TEST(Philox, GivesTheKnownAnswers) {
  using Words = std::array<uint32_t, 4>;
  const auto draw = [](uint64_t seed, uint64_t offset, uint64_t counter) {
    const std::array state{static_cast<int64_t>(seed), static_cast<int64_t>(offset)};
    return std::to_array(philox(state.data(), counter).words);
  };
  EXPECT_EQ(draw(0, 0, 0), (Words{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(draw(0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

}  // namespace
}  // namespace ng
