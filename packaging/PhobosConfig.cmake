# find_package(Phobos) gives:
#   Phobos::phobos           the shared library, with the compiler
#   Phobos::runtime          the shared library without it, which takes kernels from a pack
#   Phobos::runtime_static   the same as a static library
#   Phobos_KERNEL_CACHE      the pack, to copy beside a program as `kernel-cache`

get_filename_component(_phobos_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(Phobos_KERNEL_CACHE "${_phobos_prefix}/share/phobos/kernel-cache")

function(_phobos_import name kind file)
  add_library(Phobos::${name} ${kind} IMPORTED)
  set_target_properties(Phobos::${name} PROPERTIES
    IMPORTED_LOCATION "${_phobos_prefix}/lib/${file}"
    INTERFACE_INCLUDE_DIRECTORIES "${_phobos_prefix}/include"
    ${ARGN})
endfunction()

if(NOT TARGET Phobos::phobos)
  _phobos_import(phobos SHARED libphobos.so IMPORTED_SONAME libphobos.so)
  _phobos_import(runtime SHARED phobos-runtime/libphobos.so IMPORTED_SONAME libphobos.so)
  _phobos_import(runtime_static STATIC phobos-runtime/libphobos.a)
  target_link_libraries(Phobos::runtime_static INTERFACE m dl pthread rt util)
endif()
unset(_phobos_prefix)
