lockstep_add_gtest(coordinator_tests LABEL coordinator LIBRARIES lockstep_server
  SOURCES cluster_test.cc drift_test.cc server_test.cc
          exit_test.cc gang_test.cc group_test.cc
          history_test.cc memory_test.cc pool.cc
          scheduler_test.cc script.cc storage_test.cc)
