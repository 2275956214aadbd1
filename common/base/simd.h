#pragma once

#include <absl/base/config.h>

// LOCKSTEP_WITH_AVX2_CLONE compiles a function a second time for AVX2, and has the loader pick the
// one that suits the CPU. ThreadSanitizer would instrument that choice, and crash in it.
#if defined(__x86_64__) && !defined(ABSL_HAVE_THREAD_SANITIZER)
#define LOCKSTEP_WITH_AVX2_CLONE [[gnu::target_clones("avx2", "default")]]
#else
#define LOCKSTEP_WITH_AVX2_CLONE
#endif
