# Everything but the Python binding, so that tests/native/check can check it as a plain program.
add_library(jax_gemv_cpu STATIC attention.cc boxes.cc isa.cc product.cc sparse.cc sweeps.cc
            team.cc)
target_link_libraries(jax_gemv_cpu PUBLIC jax_gemv_options)
# Its loops are unrolled by hand. -O3 doubles the build time and gains nothing.
set_source_files_properties(sparse.cc PROPERTIES COMPILE_OPTIONS "-O2;-ftree-vectorize")

# Each instruction set: the one whose float kernels it shares, and its macros in kernels/target.h.
set(isa_portable portable PORTABLE)
set(isa_avx2 avx2 AVX2)
set(isa_avx_vnni avx2 AVX2 VNNI)
set(isa_avx512bw avx512bw AVX512)
set(isa_avx512 avx512bw AVX512 VNNI)
set(isa_neon neon NEON)
set(isa_neon_i8mm neon NEON I8MM)

set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx_vnni avx512bw avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND isas neon neon_i8mm)
endif()

option(JAX_GEMV_HOST_ISA "Compile only the best instruction set of the building machine" OFF)
if(JAX_GEMV_HOST_ISA)
  try_run(host_status host_compiled SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/host_isa.cc NO_CACHE
          RUN_OUTPUT_VARIABLE isas ARGS ${isas})
  if(NOT host_compiled OR NOT host_status EQUAL 0)
    message(FATAL_ERROR "Can't tell this machine's instruction set. Turn JAX_GEMV_HOST_ISA off.")
  endif()
endif()

# Compiles some of the kernels' sources for an instruction set, unless that is done already.
function(add_kernels name isa)
  if(TARGET ${name})
    return()
  endif()
  list(SUBLIST isa_${isa} 1 -1 macros)
  list(TRANSFORM macros PREPEND JAX_GEMV_)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE jax_gemv_options)
  target_compile_definitions(${name} PRIVATE JAX_GEMV_ISA=${isa} ${macros})
  # The source is vectorized and unrolled by hand. -O3 doubles the build time and gains nothing.
  target_compile_options(${name} PRIVATE -O2 -fno-tree-vectorize -ffp-contract=fast)
  target_sources(jax_gemv_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

foreach(isa IN LISTS isas)
  string(TOUPPER ${isa} upper)
  set_property(SOURCE isa.cc APPEND PROPERTY COMPILE_DEFINITIONS JAX_GEMV_WITH_${upper})
  list(GET isa_${isa} 0 floats)
  add_kernels(jax_gemv_${floats} ${floats} kernels/kernels.cc kernels/panel.cc kernels/attention.cc)
  if(NOT isa STREQUAL portable)
    add_kernels(jax_gemv_${isa}_integers ${isa} kernels/integers.cc)
  endif()
endforeach()

if(COMMAND add_module)
  add_module(_cpu module.cc attention_call.cc sparse_call.cc)
  target_link_libraries(_cpu PRIVATE jax_gemv_cpu)
endif()
