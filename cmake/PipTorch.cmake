# Defines the target `torch` for the PyTorch ${Torch_VERSION} that pip has put in ${pip_torch}.
#
# Its own CMake package would not do: that demands a CUDA toolkit, though nothing here is compiled
# for a GPU, and it puts the headers of an old Protobuf before ours.

string(REGEX MATCHALL "[0-9]+" version_parts ${Torch_VERSION})
list(GET version_parts 0 Torch_VERSION_MAJOR)
list(GET version_parts 1 Torch_VERSION_MINOR)
set(Torch_DIR ${pip_torch}/share/cmake/Torch)
set(TORCH_INSTALL_PREFIX ${pip_torch})

add_library(torch INTERFACE IMPORTED)
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_compile_options(torch INTERFACE
  -idirafter${pip_torch}/include -idirafter${pip_torch}/include/torch/csrc/api/include)
target_link_libraries(torch INTERFACE ${pip_torch}/lib/libtorch_cpu.so ${pip_torch}/lib/libc10.so)

if(EXISTS ${pip_torch}/lib/libtorch_cuda.so)
  # We call nothing in it, so --as-needed would drop it.
  set(CMAKE_LINK_LIBRARY_USING_always
      LINKER:--push-state,--no-as-needed <LINK_ITEM> LINKER:--pop-state)
  set(CMAKE_LINK_LIBRARY_USING_always_SUPPORTED TRUE)
  target_link_libraries(torch INTERFACE $<LINK_LIBRARY:always,${pip_torch}/lib/libtorch_cuda.so>)
endif()
