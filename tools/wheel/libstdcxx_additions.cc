// What GCC 12 to 14 have added to libstdc++ and a wheel's files call. With this they run on the
// system's own library from GCC 11 on. A second libstdc++ would not do: each has its own error
// categories, so that equal error codes compare unequal.

#include <cxxabi.h>
#include <pthread.h>

#include <condition_variable>
#include <exception>
#include <ios>
#include <mutex>
#include <string>

namespace {

// Newer headers leave it to the library to set up the standard streams.
const std::ios_base::Init streams;

}  // namespace

namespace std {

void ios_base_library_init() {}

// GCC 12 gave this a new version, which a thread's cancellation can pass through.
void condition_variable::wait(unique_lock<mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}

#if _GLIBCXX_RELEASE >= 13
template void string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);
#endif

}  // namespace std

extern "C" [[noreturn]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}
