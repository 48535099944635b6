// Prints the last of its arguments that this processor can run, for the option JAX_GEMV_HOST_ISA.
#include <cstdio>

#include "processor.h"

int main(int argc, char** argv) {
  while (argc > 1 && !jax_gemv::cpu::CanRun(argv[argc - 1])) --argc;
  std::fputs(argv[argc - 1], stdout);
}
