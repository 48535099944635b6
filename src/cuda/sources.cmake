# What the CUDA module and the emulator both compile.
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu")
set(HOST_SOURCES "${CMAKE_CURRENT_LIST_DIR}/dispatch.cc" "${CMAKE_CURRENT_LIST_DIR}/plan.cc")
