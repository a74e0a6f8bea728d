// A thread that exists only while there is work, and that is safe against fork and the end of the process.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "halfbyte/device.h"

namespace halfbyte::engine {

/// Before a fork and at exit, every worker ends after its present turn. After a fork, those of the parent go
/// on, and those of the child do at their next `wake` or `resume`.
class Worker {
 public:
  /// `turn` returns whether it should be called again, and does not throw. It uses `device`.
  Worker(Device device, std::function<bool()> turn);

  /// Waits for the present turn.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// At least one more turn will begin. If no thread can be started, `resume` says so.
  void wake() noexcept;

  /// Starts the thread if a turn is due and there is none. Throws an Error if it cannot.
  void resume();

 private:
  class Registry;

  void run();
  void halt();

  std::function<bool()> turn_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool due_ = false;
  bool running_ = false;
  bool halted_ = false;
  std::thread thread_;
};

}  // namespace halfbyte::engine
