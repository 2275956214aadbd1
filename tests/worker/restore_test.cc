#include "worker/replica/restore.h"

#include <ATen/Context.h>

#include "common/job/fingerprint.h"
#include "tests/support/matchers.h"
#include "worker/runtime/kernel_settings.h"

namespace lockstep::engine {
namespace {

// Saves a checkpoint of a job with the facts `saved`, and looks for it as the job `wanted`.
absl::Status Resume(JobFingerprint saved, JobFingerprint wanted) {
  saved["reproducible"] = wanted["reproducible"] = "true";
  const test::TemporaryFolder folder;
  const checkpoint::Store store(folder.path());
  const checkpoint::FolderName name{1, 5, "job.1"};
  checkpoint::Manifest manifest{.step = 5, .definition = saved};
  CHECK_OK(store.Write(name, manifest, {{checkpoint::kModelPart, {}}}, {}));
  CHECK_OK(store.Mark(name.ToString()));
  v1::Restore order;
  order.set_dir(folder.path());
  return CheckpointFinder().Find(order, wanted).status();
}

JobFingerprint KernelsAt(const std::string& matmul_precision) {
  at::globalContext().setFloat32MatmulPrecision(matmul_precision);
  JobFingerprint facts = DescribeKernels(c10::kCPU);
  at::globalContext().setFloat32MatmulPrecision("highest");
  return facts;
}

TEST(Restore, ReproducibleJobWithAnotherMatmulPrecision_IsRefused) {
  EXPECT_THAT(Resume(KernelsAt("medium"), KernelsAt("medium")), test::IsOk());
  EXPECT_THAT(Resume(KernelsAt("highest"), KernelsAt("medium")), test::FailsWith("matmul bf16"));
}

TEST(Restore, CheckpointOfTheFirstRelease_IsComparedOnTheKeysThatItHas) {
  JobFingerprint now = KernelsAt("highest");
  JobFingerprint released{{"pytorch", now.at("pytorch")}, {"processor", now.at("processor")}};
  EXPECT_THAT(Resume(released, now), test::IsOk());
  released["processor"] = "another";
  EXPECT_THAT(Resume(released, now), test::FailsWith("processor"));
}

}  // namespace
}  // namespace lockstep::engine
