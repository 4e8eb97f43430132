// Tells the loader which build of the kernels this processor can run.

#include "tile.h"

// The name of the widest instruction set that both the processor and the system support.
EXPORTED const char* widest_instructions() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return "avx512";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}
