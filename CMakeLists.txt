cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version ${version_line})
project(Lockstep VERSION ${version} LANGUAGES CXX)

option(LOCKSTEP_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_PYTHON "Build the Python module" ON)
# Parsing the libraries' headers is most of a build, so this is much quicker from scratch, though
# slower after an edit. Names in anonymous namespaces must therefore differ within a target.
option(CMAKE_UNITY_BUILD "Compile each target as one translation unit" ${PROJECT_IS_TOP_LEVEL})
set(LOCKSTEP_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ${SKBUILD}) # pip builds in a new folder each time.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# Each program loads only the libraries that it calls, which keeps the CLI's start short.
add_link_options(LINKER:--as-needed)
include_directories(${PROJECT_SOURCE_DIR})

if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
  # The headers of Abseil, Protobuf and gRPC change their layouts and behaviour when they see a
  # sanitizer, but the libraries were built without one.
  add_compile_options(-U__SANITIZE_ADDRESS__ -U__SANITIZE_THREAD__)
  add_compile_definitions(NDEBUG_SANITIZER)
endif()
if(LOCKSTEP_SANITIZE STREQUAL "thread")
  add_link_options(LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/tsan_symbols.map)
endif()

include(cmake/Precompile.cmake)
add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(checkpoint)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client)

set(programs lockstep_cli lockstep-coordinator lockstep-worker lockstep-trainer)
set(libraries lockstep_proto)
if(TARGET lockstep_s3)
  list(APPEND libraries lockstep_s3)
endif()
add_custom_target(programs DEPENDS ${programs} ${libraries})
if(LOCKSTEP_BUILD_PYTHON)
  add_subdirectory(python)
  add_dependencies(programs lockstep_python)
endif()
if(SKBUILD)
  include(cmake/InstallWheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
