// What GCC 13 and 14 have added to libstdc++ and a wheel's files call. With this they run on the
// system's own library from GCC 12 on. A second libstdc++ would not do: each has its own error
// categories, so that equal error codes compare unequal.

#include <cxxabi.h>

#include <exception>
#include <ios>
#include <string>

namespace {

// Newer headers leave it to the library to set up the standard streams.
const std::ios_base::Init streams;

}  // namespace

namespace std {

void ios_base_library_init() {}

#if _GLIBCXX_RELEASE >= 13
template void string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);
#endif

}  // namespace std

extern "C" [[noreturn]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}
