find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS context)

# What it takes to compile a .cu file as plain C++. Without -fno-strict-aliasing, -O2 silently gives wrong results.
add_library(gpusim_kernel_flags INTERFACE)
target_include_directories(gpusim_kernel_flags INTERFACE twins . ${PROJECT_SOURCE_DIR}/kernels/cuda)
target_link_libraries(gpusim_kernel_flags INTERFACE pptrain_headers pptrain_cuda_headers)
target_compile_options(gpusim_kernel_flags INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas)
set(alignment_checks -fsanitize=alignment -fsanitize-undefined-trap-on-error)

file(GLOB simulator_sources CONFIGURE_DEPENDS *.cpp)
add_library(gpusim OBJECT ${simulator_sources})
target_link_libraries(gpusim PUBLIC gpusim_kernel_flags Boost::context MPI::MPI_CXX DNNL)
set_source_files_properties(ptx.cpp cublas_lt.cpp PROPERTIES COMPILE_OPTIONS -O3)

# A source's language is set folder by folder, so here the same files are C++.
set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(gpusim_kernels OBJECT ${cuda_kernel_sources})
target_link_libraries(gpusim_kernels PRIVATE gpusim_kernel_flags)
target_compile_options(gpusim_kernels PRIVATE ${alignment_checks})

function(link_with_simulator target)
  target_link_libraries(${target} PRIVATE ${pptrain_libraries} pptrain_cuda_host gpusim_kernels gpusim)
  # The backend finds cuBLASLt and NCCL by name, and so finds the simulator's.
  set_property(TARGET ${target} PROPERTY ENABLE_EXPORTS ON)
  target_link_options(${target} PRIVATE LINKER:--wrap=_ZN7pptrain20available_host_bytesEv)  # see host.cpp
endfunction()

add_executable(pptrain-sim)
target_link_libraries(pptrain-sim PRIVATE pptrain_cli)
link_with_simulator(pptrain-sim)

file(GLOB simulator_tests CONFIGURE_DEPENDS tests/*.cpp)
add_executable(gpusim-tests ${simulator_tests})
target_link_libraries(gpusim-tests PRIVATE test_main)
target_compile_options(gpusim-tests PRIVATE ${alignment_checks})
link_with_simulator(gpusim-tests)
