include(../cuda/sources.cmake)

add_module(_emulator module.cc memory.cc tensor_core.cc threads.cc ${HOST_SOURCES} ${KERNEL_SOURCES})
set_source_files_properties(${KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
target_include_directories(_emulator PRIVATE .)
# -O2 builds in half the time of -O3, and runs as fast.
target_compile_options(_emulator PRIVATE -O2 -fno-strict-aliasing -Wno-unknown-pragmas)
