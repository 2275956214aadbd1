# Protobuf comes before Torch, whose package would otherwise look for one of its own.
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
find_package(AWSSDK CONFIG QUIET COMPONENTS s3) # Without it there is no s3://.

if(NOT TARGET SQLite3::SQLite3) # Its name since CMake 4.3.
  add_library(SQLite3::SQLite3 ALIAS SQLite::SQLite3)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
add_library(xxhash::xxhash UNKNOWN IMPORTED)
set_target_properties(xxhash::xxhash PROPERTIES
  IMPORTED_LOCATION ${XXHASH_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${XXHASH_INCLUDE_DIR})

# Unless Torch_DIR names one, the PyTorch is the one that Python would import. -E undoes the
# isolation in which pip builds a package.
find_package(Python3 COMPONENTS Interpreter)
set(pip_torch "")
if(Python3_FOUND AND NOT Torch_DIR)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -E -c
            "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    OUTPUT_VARIABLE pip_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # conda's package only links to the libraries of its environment.
  if(IS_SYMLINK "${pip_torch}/lib/libtorch_cpu.so"
     OR NOT EXISTS "${pip_torch}/include/torch/headeronly/version.h")
    set(pip_torch "")
  endif()
endif()

set(LOCKSTEP_HAS_NCCL OFF)
if(pip_torch)
  include(cmake/PipTorch.cmake)
else()
  find_package(Torch CONFIG)
  if(NOT Torch_FOUND)
    message(FATAL_ERROR "Lockstep is built for one PyTorch, 2.10 to 2.14. Install that first.")
  endif()
  if(TARGET torch_cuda)
    get_target_property(torch_cuda_definitions torch_cuda INTERFACE_COMPILE_DEFINITIONS)
    if("USE_C10D_NCCL" IN_LIST torch_cuda_definitions)
      set(LOCKSTEP_HAS_NCCL ON)
      find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
    endif()
  endif()
endif()
# 2.16 has replaced ProcessGroupNCCL, on whose way of aborting a regroup depends.
if(Torch_VERSION VERSION_LESS 2.10 OR Torch_VERSION VERSION_GREATER_EQUAL 2.15)
  message(FATAL_ERROR
    "Lockstep needs PyTorch 2.10 to 2.14, but ${Torch_DIR} holds ${Torch_VERSION}. "
    "Install another, or name it with Torch_DIR.")
endif()
if(LOCKSTEP_REQUIRE_NCCL AND NOT LOCKSTEP_HAS_NCCL)
  message(FATAL_ERROR "The libtorch in ${Torch_DIR} was built without NCCL.")
endif()
message(STATUS "Lockstep: PyTorch ${Torch_VERSION}, NCCL ${LOCKSTEP_HAS_NCCL}")
