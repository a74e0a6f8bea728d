// Giving up the GIL and taking it back, safely against the interpreter's end and against fork.
//
// Up to Python 3.13, a daemon thread that asks for the GIL of an ending interpreter is unwound by
// pthread_exit, which aborts the process at the first C++ frame that does not expect it. Here such a thread
// sleeps instead, as from 3.14. The process's exit and a fork both wait for the threads that are in C++, so
// that no thread runs among destroyed statics and no child inherits a held lock.
#pragma once

#include <chrono>
#include <exception>

#include "module.h"

namespace halfbyte::bindings {

/// The longest that a thread waits in C++ at a time, which is how long Ctrl-C, a fork and the exit may take.
inline constexpr std::chrono::milliseconds kPatience(50);

void guard_exit_and_fork();

[[noreturn]] void sleep_until_exit();

/// Runs `work`, which may run Python code or wait for the GIL.
template <class Work>
auto in_python(const Work& work) {
  try {
    return work();
  } catch (...) {
    if (std::current_exception()) throw;  // It is null for pthread_exit, which is no C++ exception.
    sleep_until_exit();
  }
}

/// Releases the GIL for a scope. Within it, only `with_gil` may touch Python.
class ReleasedGil {
 public:
  ReleasedGil() { release(); }
  ~ReleasedGil() { acquire(); }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  /// Whether this thread is in such a scope.
  static bool active();

  static void release();
  static void acquire();
};

using WithoutGil = nb::call_guard<ReleasedGil>;

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

/// For the thread that Python called, whether it has released the GIL or not. It must hold no lock.
template <class Work>
auto with_gil(const Work& work) {
  struct Held {
    bool taken = ReleasedGil::active();
    Held() {
      if (taken) ReleasedGil::acquire();
    }
    ~Held() {
      if (taken) ReleasedGil::release();
    }
  } const held;
  return in_python(work);
}

/// With the GIL. The arguments are converted first, as they must not be dropped by a thread that is unwound.
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const nb::tuple converted = nb::make_tuple(arguments...);
  PyObject* result = in_python([&] { return PyObject_Call(function.ptr(), converted.ptr(), nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Throws what a pending Ctrl-C raises.
void check_signals();

}  // namespace halfbyte::bindings
