# Sets `with_cuda`, and the lists of the CUDA backend's sources, which the simulator builds too.

include(CheckLanguage)
if(PPTRAIN_CUDA STREQUAL AUTO)
  check_language(CUDA)
  set(with_cuda ${CMAKE_CUDA_COMPILER})
else()
  set(with_cuda ${PPTRAIN_CUDA})
endif()
if(NOT with_cuda)
  return()
endif()

find_package(CUDAToolkit 12.0 REQUIRED)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # sm_89 runs sm_86's code, and sm_90's PTX lets the driver compile for cards that are not listed.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)
  endif()
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME ENV NCCL_ROOT PATH_SUFFIXES include REQUIRED)

add_library(pptrain_cuda_headers INTERFACE)
target_include_directories(pptrain_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS kernels/cuda/*.cpp src/comm/nccl_transport.cpp)
list(FILTER cuda_host_sources EXCLUDE REGEX absent.cpp$)
