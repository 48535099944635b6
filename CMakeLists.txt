cmake_minimum_required(VERSION 3.26)
project(jax_gemv LANGUAGES CXX)

set(JAX_GEMV_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO for ON on Linux")
option(JAX_GEMV_CPU "Build the CPU module; only work on one other module turns it off" ON)
option(JAX_GEMV_EMULATOR "Build the module that runs the CUDA source on the host" OFF)
option(JAX_GEMV_WERROR "Treat compiler warnings as errors" OFF)
# CMake's own LINUX stays set when Linux compiles for another system.
string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux for_linux)
if(JAX_GEMV_CUDA STREQUAL "AUTO")
  set(JAX_GEMV_CUDA ${for_linux})
endif()
if((JAX_GEMV_CUDA OR JAX_GEMV_EMULATOR) AND NOT for_linux)
  message(FATAL_ERROR "The CUDA module and its emulator need Linux. "
                      "Turn JAX_GEMV_CUDA and JAX_GEMV_EMULATOR off.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.11 REQUIRED
             COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to the folder of a Python package, or to nothing, without importing the package.
function(find_python_package variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(NANOBIND_FOLDER nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${NANOBIND_FOLDER}/cmake")
find_python_package(JAXLIB_FOLDER jaxlib)
if(NOT JAXLIB_FOLDER)
  message(FATAL_ERROR "The build needs jaxlib's FFI headers: pip install jaxlib==0.10.2")
endif()

# Include paths and warnings, for every target of ours.
add_library(jax_gemv_options INTERFACE)
target_include_directories(jax_gemv_options INTERFACE src)
target_include_directories(jax_gemv_options SYSTEM INTERFACE "${JAXLIB_FOLDER}/include")
target_compile_options(jax_gemv_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${JAX_GEMV_WERROR}>:-Werror>>")

add_library(jax_gemv_common STATIC src/common/decode.cc)
target_link_libraries(jax_gemv_common PUBLIC jax_gemv_options)

# One extension module of the package: `add_module(_cpu module.cc ...)`.
function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE jax_gemv_common)
  install(TARGETS ${name} LIBRARY DESTINATION jax_gemv)
endfunction()

if(JAX_GEMV_CPU)
  add_subdirectory(src/cpu)
endif()
if(JAX_GEMV_CUDA OR JAX_GEMV_EMULATOR)
  include(cmake/Toolkit.cmake)
endif()
if(JAX_GEMV_CUDA)
  add_subdirectory(src/cuda)
endif()
if(JAX_GEMV_EMULATOR)
  add_subdirectory(src/emulator)
endif()
