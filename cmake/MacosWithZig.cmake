# Cross-compiles for Apple silicon with the `ziglang` package, to show that the CPU module compiles
# and links there. It borrows this machine's Python headers, so the result is not for use.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
find_program(Python_EXECUTABLE python REQUIRED)
set(CMAKE_CXX_COMPILER ${Python_EXECUTABLE} -m ziglang c++ -target aarch64-macos.13.0)
set(CMAKE_CXX_ARCHIVE_CREATE "${Python_EXECUTABLE} -m ziglang ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL true)
# This runs after CMake has set its own rules for macOS.
set(CMAKE_PROJECT_jax_gemv_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/ZigLinker.cmake)
