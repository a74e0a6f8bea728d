// LLVM's OpenMP runtime leaks a block for each thread when a team outgrows its arrays, and suppressing that
// would hide every leak from a parallel loop. So under ASan the first team is larger than any test asks for.
#ifdef HALFBYTE_SANITIZED
#include <gtest/gtest.h>
#include <sanitizer/lsan_interface.h>

namespace halfbyte::test {
namespace {

class LargestTeam : public ::testing::Environment {
  void SetUp() override {
    const __lsan::ScopedDisabler unchecked;
    int threads = 0;
#pragma omp parallel num_threads(16) reduction(+ : threads)
    ++threads;
    EXPECT_EQ(threads, 16);
  }
};

const auto* const kLargestTeam = ::testing::AddGlobalTestEnvironment(new LargestTeam);

}  // namespace
}  // namespace halfbyte::test
#endif
