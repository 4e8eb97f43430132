// Tells the loader which build of the kernels this processor can run.

#include "tile.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// The name of the widest instruction set that both the processor and the system support. This asks
// the processor itself, since Clang on Windows does not link what __builtin_cpu_supports needs.
EXPORTED const char* widest_instructions() {
#ifdef __x86_64__
  auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  constexpr unsigned AVX_REGISTERS = 0x06, AVX512_REGISTERS = 0xe6;
  unsigned a, b, c, d, saved;  // `saved` has a bit for each set of registers that the system saves.
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA)) return "baseline";
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return "baseline";
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (has_all(saved, AVX512_REGISTERS) && has_all(b, bit_AVX512BW | bit_AVX512VL)) return "avx512";
  if (has_all(saved, AVX_REGISTERS) && has_all(b, bit_AVX2)) return "avx2";
#endif
  return "baseline";
}
