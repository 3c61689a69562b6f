# find_package(Lockstep) gives the target Lockstep::lockstep.
if(NOT TARGET Lockstep::lockstep)
  get_filename_component(_lockstep_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(Lockstep::lockstep SHARED IMPORTED)
  set_target_properties(Lockstep::lockstep PROPERTIES
    IMPORTED_LOCATION "${_lockstep_root}/lib/liblockstep.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_lockstep_root}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_17)
  unset(_lockstep_root)
endif()
