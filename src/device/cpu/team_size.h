// How many threads to use on a machine that other programs use too.
//
// A parallel region ends when its last thread does. If that thread has lost its core, the others spin for a
// time slice, milliseconds, and a decode step has hundreds of regions of microseconds. Fewer threads are then
// far faster.
#pragma once

#include <algorithm>
#include <chrono>

namespace halfbyte::cpu {

/// Halves the team when it stalls for longer than it works, and doubles it again after a while.
class TeamSize {
 public:
  using Clock = std::chrono::steady_clock;

  /// The threads for a region that starts `now`.
  int choose(int most, Clock::time_point now) {
    if (halvings_ > 0 && now - changed_ > kHold) change(-1, now);
    return std::max(1, most >> halvings_);
  }

  /// In a region of several threads that ended `now`, the calling thread `worked` and `waited` so long.
  void record(Clock::duration worked, Clock::duration waited, Clock::time_point now) {
    const Clock::duration stalled = waited > kLeastStall ? waited : Clock::duration::zero();
    lost_ = std::max(lost_ + std::min(stalled, kMostLost / 2) - worked, Clock::duration::zero());
    if (lost_ > kMostLost) change(+1, now);
  }

 private:
  /// More than waking a thread takes, and less than a time slice.
  static constexpr Clock::duration kLeastStall = std::chrono::microseconds(500);

  /// Several time slices. One stall counts for at most half, so a single pause changes nothing.
  static constexpr Clock::duration kMostLost = std::chrono::milliseconds(24);

  /// Trying the larger team may lose kMostLost again, which must be a small part of this.
  static constexpr Clock::duration kHold = 20 * kMostLost;

  void change(int step, Clock::time_point now) {
    halvings_ += step;
    changed_ = now;
    lost_ = {};
  }

  int halvings_ = 0;
  Clock::time_point changed_;
  Clock::duration lost_{};
};

}  // namespace halfbyte::cpu
