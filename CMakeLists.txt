cmake_minimum_required(VERSION 3.22)
project(pptrain VERSION 0.1.0 LANGUAGES C CXX)

set(PPTRAIN_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever nvcc is found")
option(PPTRAIN_TESTS "Build the tests and, given CUDA's headers, the simulator" ON)
option(PPTRAIN_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${PPTRAIN_WERROR}>:-Werror>>")

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_library(pptrain_headers INTERFACE)
target_include_directories(pptrain_headers INTERFACE include)
target_link_libraries(pptrain_headers INTERFACE fmt::fmt)

# An object library of every source in `folder`. Files that only some builds have are named in `device_sources`.
set(device_sources src/comm/nccl_transport.cpp src/comm/nccl_absent.cpp)
function(add_folder name folder)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${folder}/*.cpp)
  list(REMOVE_ITEM sources ${device_sources})
  add_library(pptrain_${name} OBJECT ${sources})
  target_link_libraries(pptrain_${name} PUBLIC pptrain_headers ${ARGN})
endfunction()

add_folder(base src/base nlohmann_json::nlohmann_json PkgConfig::XXHASH)
add_folder(backend src/backend Eigen3::Eigen)
add_folder(cpu kernels/cpu Eigen3::Eigen OpenMP::OpenMP_CXX DNNL)
add_folder(comm src/comm MPI::MPI_CXX OpenMP::OpenMP_CXX Threads::Threads)
add_folder(config src/config tomlplusplus::tomlplusplus nlohmann_json::nlohmann_json)
add_folder(hub src/hub nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto)
add_folder(formats src/formats nlohmann_json::nlohmann_json HDF5::HDF5 Boost::headers)
add_folder(architecture src/architecture nlohmann_json::nlohmann_json)
add_folder(text src/text nlohmann_json::nlohmann_json PkgConfig::PCRE2 PkgConfig::UTF8PROC)
add_folder(data src/data nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX Boost::iostreams)
add_folder(model src/model)
add_folder(schedule src/schedule)
add_folder(pipeline src/pipeline)
add_folder(plan src/plan nlohmann_json::nlohmann_json)
add_folder(runtime src/runtime nlohmann_json::nlohmann_json)
add_folder(run src/run nlohmann_json::nlohmann_json)
add_folder(diagnose src/diagnose nlohmann_json::nlohmann_json)
add_folder(generate src/generate nlohmann_json::nlohmann_json)
add_folder(train src/train nlohmann_json::nlohmann_json)
add_folder(export src/export nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
add_folder(cli src/cli Boost::program_options)
set(version_header ${PROJECT_BINARY_DIR}/generated/version.hpp)
add_custom_target(version BYPRODUCTS ${version_header} COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}
                  -DVERSION=${PROJECT_VERSION} -DOUTPUT=${version_header} -P ${PROJECT_SOURCE_DIR}/cmake/Version.cmake)
add_dependencies(pptrain_runtime version)
target_include_directories(pptrain_runtime PRIVATE ${PROJECT_BINARY_DIR}/generated)
# The linker keeps the first copy of an inline function, so the code with AVX2 comes last.
set(pptrain_libraries base backend comm config hub formats architecture text data model schedule pipeline plan runtime
                      run diagnose export generate train cpu)
list(TRANSFORM pptrain_libraries PREPEND pptrain_)

# Not -march=native: clusters build on one machine and run on others. oneDNN picks its instructions at run time.
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx2\"); }" PPTRAIN_AVX2)
target_compile_options(pptrain_cpu PRIVATE -O3 -fno-math-errno)
if(PPTRAIN_AVX2)
  # cpu_backend.cpp asks whether the processor has AVX2, so it must run without.
  file(GLOB vector_sources kernels/cpu/*.cpp)
  list(FILTER vector_sources EXCLUDE REGEX cpu_backend.cpp$)
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  target_compile_definitions(pptrain_cpu PRIVATE PPTRAIN_AVX2)
endif()
set_source_files_properties(src/backend/convert.cpp PROPERTIES COMPILE_OPTIONS -O3)

# The Python helpers are compiled in.
foreach(script src/text/chat_helper.py src/data/table_helper.py)
  cmake_path(GET script STEM name)
  file(READ ${script} ${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
endforeach()
configure_file(src/text/python_sources.hpp.in generated/python_sources.hpp @ONLY)
target_include_directories(pptrain_text PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_include_directories(pptrain_data PRIVATE ${PROJECT_BINARY_DIR}/generated)

if(with_cuda)
  add_library(pptrain_cuda_host OBJECT ${cuda_host_sources})
  target_link_libraries(pptrain_cuda_host PUBLIC pptrain_headers pptrain_cuda_headers ${CMAKE_DL_LIBS})

  add_library(pptrain_device OBJECT ${cuda_kernel_sources})
  target_include_directories(pptrain_device PRIVATE kernels/cuda)
  target_link_libraries(pptrain_device PUBLIC pptrain_headers CUDA::cudart_static)
  target_compile_options(pptrain_device PRIVATE -lineinfo "$<$<BOOL:${PPTRAIN_WERROR}>:--Werror=all-warnings>")
  # Some kernels fill the registers by design. For them, tools/kernel_figures.py allows a few bytes of spill.
  set(never_spilling ${cuda_kernel_sources})
  list(FILTER never_spilling EXCLUDE REGEX "/(attention_(forward|query_gradient|key_gradient)|delta_rule_gradients).cu$")
  set_source_files_properties(${never_spilling} PROPERTIES COMPILE_OPTIONS
                              -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  set(device_libraries pptrain_cuda_host pptrain_device)
else()
  add_library(pptrain_device OBJECT kernels/cuda/absent.cpp src/comm/nccl_absent.cpp)
  target_link_libraries(pptrain_device PUBLIC pptrain_headers)
  set(device_libraries pptrain_device)
endif()

add_executable(pptrain)
target_link_libraries(pptrain PRIVATE pptrain_cli ${device_libraries} ${pptrain_libraries})
# Where this toolkit's cuBLASLt and NCCL are, for when they are loaded.
set_property(TARGET pptrain PROPERTY BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR} ${NCCL_INCLUDE_DIR}/../lib)

include(cmake/Install.cmake)

if(PPTRAIN_TESTS)
  add_subdirectory(tests)
endif()
