find_package(doctest REQUIRED)
add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/*.cpp)
add_executable(pptrain-tests ${unit_tests})
target_link_libraries(pptrain-tests PRIVATE test_main ${pptrain_libraries} ${device_libraries})

if(with_cuda)
  add_subdirectory(gpusim)
endif()
