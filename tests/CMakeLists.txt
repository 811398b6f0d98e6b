if(with_cuda)
  add_subdirectory(gpusim)
endif()
