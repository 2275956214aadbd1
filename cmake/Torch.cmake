# Defines the target `torch`. Unless Torch_DIR names a PyTorch, it is the one that Python would
# import. Where PyTorch has CUDA, whatever links the target loads libtorch_cuda, which registers it.

set(LOCKSTEP_TORCH_PYTHON "" CACHE FILEPATH "The Python that has PyTorch, if not the one found")
set(torch_builds ${PROJECT_SOURCE_DIR}/python/lockstep/_torch_builds.py)

find_package(Python3 COMPONENTS Interpreter)
if(NOT LOCKSTEP_TORCH_PYTHON)
  set(LOCKSTEP_TORCH_PYTHON ${Python3_EXECUTABLE})
endif()

set(pip_torch "")
if(LOCKSTEP_TORCH_PYTHON AND NOT Torch_DIR)
  # -E undoes the isolation in which pip builds a package.
  execute_process(COMMAND ${LOCKSTEP_TORCH_PYTHON} -E ${torch_builds}
                  OUTPUT_VARIABLE installed ERROR_QUIET)
  string(JSON from_pip ERROR_VARIABLE absent GET "${installed}" from_pip)
  if(from_pip)
    string(JSON pip_torch GET "${installed}" folder)
    string(JSON Torch_VERSION GET "${installed}" build)
  endif()
endif()

foreach(bound OLDEST NEWEST_TESTED)
  file(STRINGS ${torch_builds} line REGEX "^${bound} = ")
  string(REGEX MATCH "[0-9.]+" ${bound} ${line})
endforeach()

if(pip_torch)
  include(cmake/PipTorch.cmake)
else()
  find_package(Torch CONFIG)
  if(NOT Torch_FOUND)
    message(FATAL_ERROR "Lockstep is built for one PyTorch, ${OLDEST} or later. Install that first.")
  endif()
endif()

if(Torch_VERSION VERSION_LESS OLDEST)
  message(FATAL_ERROR
    "Lockstep needs PyTorch ${OLDEST} or later, but ${Torch_DIR} holds ${Torch_VERSION}. "
    "Install another, or name it with Torch_DIR.")
elseif("${Torch_VERSION_MAJOR}.${Torch_VERSION_MINOR}" VERSION_GREATER NEWEST_TESTED)
  message(WARNING
    "Lockstep is tested with PyTorch ${OLDEST} to ${NEWEST_TESTED}, and tries ${Torch_VERSION}.")
endif()
message(STATUS "Lockstep: PyTorch ${Torch_VERSION}")
