find_package(doctest REQUIRED)
add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/*.cpp fuzz/*.cpp)
add_executable(pptrain-tests ${unit_tests})
target_link_libraries(pptrain-tests PRIVATE test_main ${pptrain_libraries} ${device_libraries})

if(with_cuda)
  add_subdirectory(gpusim)
endif()

add_library(disk-faults MODULE disk_faults.cpp)
set_target_properties(disk-faults PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(disk-faults PRIVATE ${CMAKE_DL_LIBS})
