add_library(lockstep_arrays STATIC array.cc zip.cc)
target_link_libraries(lockstep_arrays PUBLIC lockstep_checkpoint PRIVATE ZLIB::ZLIB)
add_executable(lockstep-trainer
  datasets.cc export.cc main.cc models.cc pt_file.cc train.cc)
target_link_libraries(lockstep-trainer PRIVATE lockstep lockstep_arrays absl::log_initialize
  nlohmann_json::nlohmann_json)
