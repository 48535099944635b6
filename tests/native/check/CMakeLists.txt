# The CPU kernels and their threads as a plain program, for sanitizers and emulated processors.
cmake_minimum_required(VERSION 3.25)
project(jax_gemv_cpu_check LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_library(jax_gemv_options INTERFACE)
target_include_directories(jax_gemv_options INTERFACE ../../../src)
target_compile_options(jax_gemv_options INTERFACE -Wall -Wextra -Werror)
add_subdirectory(../../../src/cpu cpu)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")  # Its inlined loops would take minutes to instrument.
  set_source_files_properties(../../../src/cpu/sparse.cc TARGET_DIRECTORY jax_gemv_cpu
                              PROPERTIES COMPILE_OPTIONS -O0)
endif()

add_executable(check main.cc)
target_link_libraries(check PRIVATE jax_gemv_cpu Threads::Threads)

add_executable(team team.cc ../../../src/cpu/team.cc)
target_link_libraries(team PRIVATE jax_gemv_options Threads::Threads)

option(SIMULATE_X86 "Check the source of the later x86 instruction sets, with only AVX2" OFF)
function(simulate isa macros)
  list(TRANSFORM ARGN PREPEND ../../../src/cpu/kernels/)
  add_library(simulated_${isa} OBJECT ${ARGN})
  target_link_libraries(simulated_${isa} PRIVATE jax_gemv_options)
  target_compile_definitions(simulated_${isa}
    PUBLIC JAX_GEMV_SIMULATED PRIVATE JAX_GEMV_ISA=simulated_${isa} ${macros})
  target_compile_options(simulated_${isa} PRIVATE -O1 -mavx2 -mfma -mf16c -Wno-psabi
                         -include ${CMAKE_CURRENT_SOURCE_DIR}/simulated_x86.h)
  target_link_libraries(check PRIVATE simulated_${isa})
endfunction()
if(SIMULATE_X86)
  simulate(avx_vnni "JAX_GEMV_AVX2;JAX_GEMV_VNNI" integers.cc)
  simulate(avx512bw JAX_GEMV_AVX512 kernels.cc panel.cc attention.cc integers.cc)
  simulate(avx512 "JAX_GEMV_AVX512;JAX_GEMV_VNNI" integers.cc)
endif()
