#include "device/cpu/team_size.h"

#include <gtest/gtest.h>

namespace halfbyte::test {
namespace {

using namespace std::chrono_literals;
using Clock = cpu::TeamSize::Clock;

/// A machine on which a team that is larger than the free cores waits a time slice in each region.
struct Machine {
  /// Runs regions of 160 us of work for `time`, and returns the share of the free cores that they used.
  double run(int free_cores, Clock::duration time) {
    constexpr Clock::duration kWork = 160us;
    Clock::duration done{};
    for (const Clock::time_point end = now + time; now < end; done += kWork) {
      const int team = size.choose(8, now);
      const Clock::duration waited = team > free_cores ? 3ms : 0ms;
      now += kWork / team + waited;
      if (team > 1) size.record(kWork / team, waited, now);
    }
    return std::chrono::duration<double>(done) / time / free_cores;
  }

  cpu::TeamSize size;
  Clock::time_point now;
};

TEST(CpuTeamSize, FollowsTheFreeCores) {
  Machine machine;
  for (const int free_cores : {8, 1, 4, 2, 8}) {
    machine.run(free_cores, 2s);
    EXPECT_GT(machine.run(free_cores, 5s), 0.9) << free_cores << " free cores";
  }
}

TEST(CpuTeamSize, KeepsItsSizeThroughWhatAnIdleMachineDoes) {
  cpu::TeamSize size;
  const Clock::time_point now;
  for (int i = 0; i < 1000; ++i) {
    size.record(10us, 100us, now);  // Sleeping threads are woken.
    size.record(10ms, 5ms, now);    // Long work ends unevenly.
  }
  size.record(10us, 10s, now);  // The process is suspended.
  EXPECT_EQ(size.choose(8, now), 8);
}

}  // namespace
}  // namespace halfbyte::test
