#include "engine/worker.h"

#include <pthread.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <set>
#include <system_error>
#include <utility>

#include "core/check.h"

namespace halfbyte::engine {
namespace {

/// Long enough to serve calls that follow one another. Its OpenMP team and scratch memory end with the
/// thread.
constexpr std::chrono::milliseconds kLinger(100);

}  // namespace

class Worker::Registry {
 public:
  static void add(Worker& worker, Device device) {
    // Once for each kind of device, so that the workers end before what its first use has set up.
    static std::array<std::once_flag, 2> registered;
    std::call_once(registered[device.kind == DeviceKind::cpu ? 0 : 1], [] {
      std::atexit([] {
        const std::scoped_lock lock(get().mutex_);
        get().halt_all();
      });
    });
    const std::scoped_lock lock(get().mutex_);
    get().workers_.insert(&worker);
  }

  static void remove(Worker& worker) {
    const std::scoped_lock lock(get().mutex_);
    worker.halt();
    get().workers_.erase(&worker);
  }

 private:
  static Registry& get() {
    static auto& registry = *new Registry;  // Workers may be destroyed after any static.
    return registry;
  }

  static void before_fork() {
    get().mutex_.lock();
    get().halt_all();
    for (Worker* worker : get().workers_) worker->mutex_.lock();
  }

  template <bool kInParent>
  static void after_fork() {
    for (Worker* worker : get().workers_) {
      worker->halted_ = false;
      const bool due = worker->due_;
      worker->mutex_.unlock();
      if (kInParent && due) worker->wake();
    }
    get().mutex_.unlock();
  }

  void halt_all() const {
    for (Worker* worker : workers_) worker->halt();
  }

  /// From the library's loading on, so that it runs after the handlers of whoever uses the library.
  static inline const int kForkHandlers = pthread_atfork(before_fork, after_fork<true>, after_fork<false>);

  std::mutex mutex_;
  std::set<Worker*> workers_;
};

Worker::Worker(Device device, std::function<bool()> turn) : turn_(std::move(turn)) {
  Registry::add(*this, device);
}

Worker::~Worker() { Registry::remove(*this); }

void Worker::wake() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    due_ = true;
  }
  changed_.notify_one();
  try {
    resume();
  } catch (const Error&) {
    return;
  }
}

void Worker::resume() {
  const std::scoped_lock lock(mutex_);
  if (running_ || halted_ || !due_) return;
  if (thread_.joinable()) thread_.join();
  try {
    thread_ = std::thread(&Worker::run, this);
  } catch (const std::system_error& error) {
    fail<Error>("the model's thread could not be started: ", error.what());
  }
  running_ = true;
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, kLinger, [&] { return due_ || halted_; }) && !halted_) {
    due_ = false;
    lock.unlock();
    const bool again = turn_();
    lock.lock();
    due_ |= again;
  }
  running_ = false;
}

void Worker::halt() {
  std::thread ending;
  {
    const std::scoped_lock lock(mutex_);
    halted_ = true;
    ending = std::move(thread_);
  }
  changed_.notify_one();
  if (ending.joinable()) ending.join();
}

}  // namespace halfbyte::engine
