# cmake -S . -B build -DCMAKE_PREFIX_PATH=/where/phobos/is && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(game_loop CXX)

find_package(Phobos 0.1 REQUIRED)
set(PHOBOS_LIBRARY Phobos::phobos CACHE STRING "Or Phobos::runtime or Phobos::runtime_static")

add_executable(game_loop game_loop.cpp)
target_compile_features(game_loop PRIVATE cxx_std_17)
target_link_libraries(game_loop PRIVATE ${PHOBOS_LIBRARY})
