# Each NAME_test.cc is a program. The other sources here are helpers that all of them may use.
file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
file(GLOB helpers CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM helpers ${tests})

add_library(test_helpers STATIC ${helpers})
target_include_directories(test_helpers PUBLIC .)
target_link_libraries(test_helpers PUBLIC jaxcoll)

foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_helpers)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
