// Prints the last of its arguments that this processor can run, for the option JAX_GEMV_HOST_ISA.
#include <cstdio>

#include "processor.h"

int main(int argc, char** argv) {
  const char* best = "portable";
  for (int i = 1; i < argc; ++i) {
    if (jax_gemv::cpu::CanRun(argv[i])) best = argv[i];
  }
  std::fputs(best, stdout);
}
