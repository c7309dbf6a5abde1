#pragma once

#include <Python.h>

namespace edgeinfer {

// Releases the GIL for its lifetime.
//
// During interpreter shutdown, Python before 3.14 terminates a daemon thread that requests the GIL by unwinding its
// stack, which aborts the process inside a destructor. Unlike pybind11's guards, this one blocks such a thread forever.
class WithoutGil {
 public:
  WithoutGil() : thread_state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { acquire_gil(); }

  // Calls `callback`, which may throw, with the GIL held.
  template <class Callback>
  void interrupt(const Callback& callback) const {
    acquire_gil();
    struct ReleaseOnExit {
      ~ReleaseOnExit() { PyEval_SaveThread(); }
    } release_on_exit;
    callback();
  }

 private:
  void acquire_gil() const;

  PyThreadState* const thread_state_;
};

}  // namespace edgeinfer
