# The CPU kernels and their threads as a plain program, for sanitizers and emulated processors.
# tools/cpu-check builds and runs it.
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

add_executable(check main.cc)
target_link_libraries(check PRIVATE jax_gemv_cpu Threads::Threads)
