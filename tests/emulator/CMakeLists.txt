# The CUDA backend on an emulated GPU, as build/emulator/lib/libbaton_cuda.so. Its host code is the real module's own
# object files. Its kernels are compiled as C++, with the headers under shadow/ in place of those that hold PTX.
if(NOT TARGET baton_cuda OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 OR BATON_SANITIZE)
  return()
endif()
enable_language(CXX)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1 -march=native -fopenmp-simd -fno-strict-aliasing -fno-semantic-interposition")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator/lib)
list(APPEND CMAKE_INSTALL_RPATH ${PROJECT_BINARY_DIR}/lib)

# The backend finds NCCL by this name, among the libraries that are already loaded.
add_library(emulated_gpu SHARED blas.cpp device.cpp nccl.cpp stream.cpp threads.cpp)
set_target_properties(emulated_gpu PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_include_directories(emulated_gpu SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(emulated_gpu PRIVATE -Wall -Wextra)
target_link_libraries(emulated_gpu PUBLIC baton_base rt)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/ops/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated_cuda MODULE ${kernels} "$<FILTER:$<TARGET_OBJECTS:baton_cuda>,INCLUDE,\\.c\\.o$>")
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME baton_cuda)
target_include_directories(emulated_cuda BEFORE PRIVATE shadow)
target_compile_options(emulated_cuda PRIVATE --include=${CMAKE_CURRENT_SOURCE_DIR}/builtins.h)
target_link_libraries(emulated_cuda PRIVATE emulated_gpu baton_cuda_plan ${CMAKE_DL_LIBS})
target_link_options(emulated_cuda PRIVATE LINKER:--no-undefined)

add_executable(emulated_cases_test ../kernels/cases_test.c)
target_compile_definitions(emulated_cases_test PRIVATE EMULATED_GPU=true)
target_link_libraries(emulated_cases_test PRIVATE dep::cmocka baton_kernel_checks)
add_dependencies(emulated_cases_test emulated_cuda)

# A sample of the table that reaches every kernel, in about two minutes.
add_test(NAME emulator_cases_test COMMAND emulated_cases_test
  default/layers/int4 default/layers/fp8 portable/head/64/ default/attention/window-100 portable/attention/window-5/
  grouped/head/order default/grouped/down/order experts/absent/ default/experts/all-on-one/fp8 taps/mlp taps/router
  default/experts/mixed-layers/int4
  default/attention/late-peak/head-128/kv-int8 default/long-step/head-128/ default/ranks/experts/halves/spread/fp8
  default/ranks/layers/bf16 default/sample/everything default/relay/window-5/
  default/copies/kv-int8/host default/multiply/one-operand)
set_tests_properties(emulator_cases_test PROPERTIES TIMEOUT 1800 COST 1000)
