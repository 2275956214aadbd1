# Protobuf comes before Torch, whose package would otherwise look for one of its own.
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)

if(NOT TARGET SQLite3::SQLite3) # Its name since CMake 4.3.
  add_library(SQLite3::SQLite3 ALIAS SQLite::SQLite3)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
add_library(xxhash::xxhash UNKNOWN IMPORTED)
set_target_properties(xxhash::xxhash PROPERTIES
  IMPORTED_LOCATION ${XXHASH_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${XXHASH_INCLUDE_DIR})

find_package(Torch CONFIG REQUIRED)
if(Torch_VERSION VERSION_LESS 2.10 OR Torch_VERSION VERSION_GREATER_EQUAL 2.15)
  message(FATAL_ERROR
    "Lockstep needs PyTorch 2.10 to 2.14, but ${Torch_DIR} holds ${Torch_VERSION}. "
    "Point CMAKE_PREFIX_PATH at another.")
endif()

set(LOCKSTEP_HAS_NCCL OFF)
if(TARGET torch_cuda)
  get_target_property(torch_cuda_definitions torch_cuda INTERFACE_COMPILE_DEFINITIONS)
  if("USE_C10D_NCCL" IN_LIST torch_cuda_definitions)
    set(LOCKSTEP_HAS_NCCL ON)
    # A PyPI torch keeps its NCCL in a package beside it. That header must win: see cuda.yaml.
    find_path(NCCL_INCLUDE_DIR nccl.h PATHS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include
              NO_DEFAULT_PATH)
    find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  endif()
endif()
if(LOCKSTEP_REQUIRE_NCCL AND NOT LOCKSTEP_HAS_NCCL)
  message(FATAL_ERROR "The libtorch in ${Torch_DIR} was built without NCCL.")
endif()
message(STATUS "Lockstep: PyTorch ${Torch_VERSION}, NCCL ${LOCKSTEP_HAS_NCCL}")
