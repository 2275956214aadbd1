// In LD_PRELOAD, this makes opening a file fail or hang. While the file that $FLAKY_STORAGE names
// exists, it holds an errno, or 0 for a hang, and then a part of the paths that are affected. A
// hang creates that file's name with ".hung" added.

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int open(const char* path, int flags, ...) {
  static const auto real = reinterpret_cast<decltype(&open)>(dlsym(RTLD_NEXT, "open"));
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (static_cast<unsigned>(flags) & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);

  const char* rule = std::getenv("FLAKY_STORAGE");
  int error = 0;
  std::string part;
  if (rule == nullptr || !(std::ifstream(rule) >> error >> part) ||
      std::strstr(path, part.c_str()) == nullptr) {
    return real(path, flags, mode);
  }
  if (error == 0) {
    std::ofstream(std::string(rule) + ".hung").put('\n');
    while (true) pause();
  }
  errno = error;
  return -1;
}
