// Defines the symbols that GCC 12 to 14 have added to libstdc++ and that a wheel's files call, so
// that the wheel runs on the system's own libstdc++ from GCC 11 on. bundle_libraries.py binds the
// files to these definitions.
//
// The usual ways out do not work here:
// - A second libstdc++, bundled or linked statically, would run beside the one that PyTorch has
//   loaded. Each has its own error categories, so equal error codes would compare unequal.
// - An older compiler, or manylinux's, would help only the code that it compiles. gRPC, Protobuf
//   and Abseil come prebuilt from conda-forge.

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

// GCC 12 gave this function a new symbol version, through which a cancelled thread can unwind.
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
