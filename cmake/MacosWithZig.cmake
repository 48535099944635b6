# Cross-compiles for Apple silicon with the `ziglang` package, to show that the CPU module compiles
# and links there. It borrows this machine's Python headers, so the result is not for use.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
find_program(Python_EXECUTABLE python REQUIRED)
set(CMAKE_CXX_COMPILER ${Python_EXECUTABLE} -m ziglang c++ -target aarch64-macos.13.0)
set(CMAKE_CXX_ARCHIVE_CREATE "${Python_EXECUTABLE} -m ziglang ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL true)
# Zig's linker makes no bundles, and reads no list of the symbols that Python will provide.
set(CMAKE_CXX_CREATE_SHARED_MODULE
    "<CMAKE_CXX_COMPILER> -shared -undefined dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
