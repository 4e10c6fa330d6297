cmake_minimum_required(VERSION 3.20)
project(jaxcoll LANGUAGES CXX)

option(JAXCOLL_PYTHON "Build the Python module" ON)
option(JAXCOLL_TESTS "Build the C++ tests" OFF)
set(JAXCOLL_SANITIZE "" CACHE STRING "The value for -fsanitize, such as thread or address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(JAXCOLL_SANITIZE)
  add_compile_options(-fsanitize=${JAXCOLL_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${JAXCOLL_SANITIZE})
endif()

find_package(Threads REQUIRED)

# Everything that knows neither XLA nor Python.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
     cc/core/*.cc cc/control/*.cc cc/cuda/*.cc cc/runtime/*.cc cc/transport/*.cc)
add_library(jaxcoll STATIC ${library_sources})
target_include_directories(jaxcoll PUBLIC cc PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
target_compile_options(jaxcoll PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(jaxcoll PUBLIC Threads::Threads ${CMAKE_DL_LIBS} rt)

if(JAXCOLL_TESTS)
  enable_testing()
  add_subdirectory(tests/cc)
endif()
