#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace halfbyte::bindings {
namespace {

std::atomic<int> threads_in_cpp = 0;
thread_local PyThreadState* released_state = nullptr;

/// The caller holds the GIL, or the interpreter has ended, so no further thread enters.
void wait_for_threads_in_cpp() {
  while (threads_in_cpp > (ReleasedGil::active() ? 1 : 0)) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace

void guard_exit_and_fork() {
  Py_AtExit(wait_for_threads_in_cpp);
  pthread_atfork(wait_for_threads_in_cpp, nullptr, nullptr);
}

void sleep_until_exit() {
  for (;;) pause();
}

bool ReleasedGil::active() { return released_state != nullptr; }

void ReleasedGil::release() {
  ++threads_in_cpp;
  released_state = PyEval_SaveThread();
}

void ReleasedGil::acquire() {
  --threads_in_cpp;
  in_python([] { PyEval_RestoreThread(std::exchange(released_state, nullptr)); });
}

void check_signals() {
  with_gil([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

}  // namespace halfbyte::bindings
