add_library(lockstep_checkpoint STATIC manifest.cc safetensors.cc store.cc)
target_link_libraries(lockstep_checkpoint
  PUBLIC lockstep_common
  PRIVATE nlohmann_json::nlohmann_json)
