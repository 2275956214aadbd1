# Defines the target `torch` for a PyTorch that pip has installed in ${pip_torch}.
#
# Its own CMake package would not do: that demands a CUDA toolkit, though nothing here is compiled
# for a GPU, and it puts the headers of an old Protobuf before ours.

file(STRINGS ${pip_torch}/include/torch/headeronly/version.h version_lines
     REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . Torch_VERSION)
list(GET version_parts 0 Torch_VERSION_MAJOR)
list(GET version_parts 1 Torch_VERSION_MINOR)
set(Torch_DIR ${pip_torch}/share/cmake/Torch)
set(TORCH_INSTALL_PREFIX ${pip_torch})
cmake_path(GET pip_torch PARENT_PATH pip_packages)

set(libraries torch_cpu c10)
set(headers ${pip_torch}/include ${pip_torch}/include/torch/csrc/api/include)
set(definitions USE_DISTRIBUTED USE_C10D_GLOO)
if(EXISTS ${pip_torch}/lib/libtorch_cuda.so)
  list(APPEND libraries torch_cuda c10_cuda)
  list(APPEND definitions USE_C10D_NCCL)
  file(GLOB cuda_headers ${pip_packages}/nvidia/*/include)
  # NVIDIA's packages lack the compiler's crt/ headers, and Triton brings them.
  list(APPEND headers ${cuda_headers} ${pip_packages}/triton/backends/nvidia/include)
  # pyproject.toml asks for this one, so it is in the environment in which pip builds.
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE build_packages)
  find_path(CCCL_INCLUDE_DIR nv/target HINTS ${cuda_headers} ${build_packages}
            PATH_SUFFIXES nvidia/cu13/include)
  if(NOT CCCL_INCLUDE_DIR)
    message(FATAL_ERROR "CUDA's headers need <nv/target>. Run: pip install nvidia-cuda-cccl")
  endif()
  list(APPEND headers ${CCCL_INCLUDE_DIR})
  file(GLOB cuda_runtime ${pip_packages}/nvidia/*/lib/libcudart.so.*)
  set(LOCKSTEP_HAS_NCCL ON)
  # ProcessGroupNCCL's options embed a struct of NCCL's, so no other nccl.h may come first.
  find_path(NCCL_INCLUDE_DIR nccl.h PATHS ${pip_packages}/nvidia/nccl/include NO_DEFAULT_PATH REQUIRED)
endif()
list(TRANSFORM libraries REPLACE ".+" "${pip_torch}/lib/lib\\0.so")
list(TRANSFORM headers PREPEND -idirafter)

add_library(torch INTERFACE IMPORTED)
target_compile_definitions(torch INTERFACE ${definitions})
target_compile_options(torch INTERFACE ${headers})
target_link_libraries(torch INTERFACE ${libraries} ${cuda_runtime})
