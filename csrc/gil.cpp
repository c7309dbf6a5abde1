// Selects the C form of pthread_cleanup_push. The C++ form needs the system unwinder, and a wheel links its own.
#undef __EXCEPTIONS

#include "gil.h"

#include <pthread.h>
#include <unistd.h>

namespace edgeinfer {
namespace {

void sleep_forever(void*) {
  for (;;) pause();
}

}  // namespace

void WithoutGil::acquire_gil() const {
  pthread_cleanup_push(sleep_forever, nullptr);
  PyEval_RestoreThread(thread_state_);
  pthread_cleanup_pop(0);
}

}  // namespace edgeinfer
