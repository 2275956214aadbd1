# A project of its own: copy this folder anywhere, and point CMAKE_PREFIX_PATH at an installed Lockstep.
cmake_minimum_required(VERSION 3.25)
project(Spirals LANGUAGES CXX)

find_package(Lockstep REQUIRED)

add_executable(spirals spirals.cc)
target_link_libraries(spirals PRIVATE Lockstep::lockstep)
