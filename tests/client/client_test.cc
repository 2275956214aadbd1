// Tests how job files are read, and how events are printed as JSON and as a progress line.

#include <limits>

#include <absl/strings/str_replace.h>

#include "client/job/job_file.h"
#include "client/output/json.h"
#include "common/base/messages.h"
#include "common/job/event_text.h"
#include "common/job/job_spec.h"
#include "common/os/files.h"
#include "tests/support/matchers.h"

namespace lockstep::client {
namespace {

using test::FailsWith;
using test::IsOk;
using testing::ElementsAre;

constexpr char kJob[] = R"(model: {kind: cnn}
data:
  train: {inputs: mes données/x.gz, targets: /data/y.npy}
optimizer:
  lr: 1e-3
global_batch: 128
micro_batch: 32
)";

class JobFile : public testing::Test {
 protected:
  absl::StatusOr<v1::JobSpec> Load(const std::string& text,
                                   const std::vector<std::string>& overrides = {}) {
    EXPECT_THAT(WriteFile(folder_.path() / "job.yaml", text), IsOk());
    return LoadJobFile(folder_.path() / "job.yaml", overrides);
  }

  absl::StatusOr<v1::JobSpec> LoadWith(const std::string& line) { return Load(kJob + line + "\n"); }

  test::TemporaryFolder folder_;
};

TEST_F(JobFile, LabelsAndEnv_AreTextAndCanBeOverriddenOneByOne) {
  const auto spec = Load(std::string(kJob) +
                             "labels: {a.b/c: 007}\nenv: {A: 1.10, B: no, C: '', D: "
                             "x}\ncheckpoint: {dir: 's3://b/k'}\n",
                         {"env.A=[$x]", "env.D=null", "labels.d.e=f"});
  ASSERT_THAT(spec, IsOk());
  using Map = std::map<std::string, std::string>;
  EXPECT_EQ(Map(spec->env().begin(), spec->env().end()),
            (Map{{"A", "[$x]"}, {"B", "no"}, {"C", ""}}));
  EXPECT_EQ(Map(spec->labels().begin(), spec->labels().end()),
            (Map{{"a.b/c", "007"}, {"d.e", "f"}}));
  EXPECT_EQ(spec->checkpoint().dir(), "s3://b/k");
  for (const auto& [line, error] :
       Map{{"env: [A]", ":8: env is a list"},
           {"env: {A: }", "env.A has no value"},
           {"env: {A: 1, A: 2}", "given twice"},
           {"env: {LOCKSTEP_TOKEN: x}", "for the worker to set"},
           {"labels: {a: b c}", "a label's name"},
           {"priority: 101", "priority"},
           {"checkpoint: {dir: 's3://b/../c'}", "s3://BUCKET/PREFIX"},
           {"checkpoint: {dir: 'gs://b/c'}", "must be a folder or s3://"}}) {
    EXPECT_THAT(LoadWith(line), FailsWith(error));
  }
}

TEST_F(JobFile, Minimal_GetsDefaultsAndAbsolutePaths) {
  const auto spec = Load(kJob);
  ASSERT_THAT(spec, IsOk());
  EXPECT_EQ(spec->name(), "job");
  EXPECT_EQ(spec->data().train().inputs(), folder_.path() / "mes données/x.gz");
  EXPECT_EQ(spec->data().train().targets(), "/data/y.npy");
  EXPECT_EQ(spec->checkpoint().dir(), folder_.path() / "checkpoints/job");
  EXPECT_EQ(spec->optimizer().lr(), 0.001);
  EXPECT_EQ(spec->workers().max(), 4);
  EXPECT_THAT(spec->model().channels(), ElementsAre(32, 64));

  v1::JobSpec again = *spec;
  EXPECT_EQ(CompleteJobSpec(again), std::nullopt);
  EXPECT_TRUE(Same(again, *spec));
}

TEST_F(JobFile, AsOtherEditorsSaveIt_MeansTheSame) {
  const v1::JobSpec expected = Load(kJob).value();
  for (const std::string& text :
       {"\xEF\xBB\xBF" + absl::StrReplaceAll(kJob, {{"\n", "\r\n"}}),
        absl::StrReplaceAll(kJob, {{"\n", "\r"}}), absl::StrCat("---\n# note\n", kJob, "\n\n...\n"),
        absl::StrReplaceAll(kJob, {{"1e-3", "'0.001'"}, {"128", "1.28e2"}, {"32", "3_2"}})}) {
    const auto spec = Load(text);
    ASSERT_THAT(spec, IsOk()) << text;
    EXPECT_TRUE(Same(*spec, expected)) << text;
  }
}

TEST_F(JobFile, UnknownKey_NamesTheLineAndTheNearest) {
  EXPECT_THAT(LoadWith("epoch: 3"),
              FailsWith("job.yaml:8: unknown key 'epoch'; did you mean 'epochs'?"));
  EXPECT_THAT(LoadWith("workers:\n  mxa: 3"),
              FailsWith("job.yaml:9: unknown key 'workers.mxa'; did you mean 'workers.max'?"));
  EXPECT_THAT(LoadWith("lr: 3"), FailsWith("did you mean 'optimizer.lr'?"));
}

TEST_F(JobFile, BadValue_NamesTheLineAndWhatIsWanted) {
  EXPECT_THAT(LoadWith("epochs: five"),
              FailsWith(":8: epochs is 'five', but must be a whole number"));
  EXPECT_THAT(LoadWith("epochs: 1.000"), FailsWith("must be a whole number"));
  EXPECT_THAT(LoadWith("epochs: [1]"), FailsWith("epochs is a list"));
  EXPECT_THAT(LoadWith("epochs: 0"), FailsWith(":8: epochs is 0, but must be at least 1"));
  EXPECT_THAT(LoadWith("shuffle: maybe"), FailsWith("true or false"));
  EXPECT_THAT(LoadWith("workers: 4"), FailsWith("workers: {min: ...}"));
  EXPECT_THAT(LoadWith("workers: {min: 3, max: 2}"), FailsWith(":8: workers.max is 2"));
  EXPECT_THAT(LoadWith("clip_grad_norm: nan"), FailsWith("must be more than 0"));
  EXPECT_THAT(LoadWith("name: ../up"), FailsWith(":8: name must not"));
  EXPECT_THAT(LoadWith("global_batch: 64"), FailsWith(":8: global_batch is given twice"));
  EXPECT_THAT(LoadWith("seed: [1"), FailsWith("not valid YAML"));
  EXPECT_THAT(Load(""), FailsWith("not a job file"));
  EXPECT_THAT(Load("{command: [a]},\n"), FailsWith("more follows the end"));
  EXPECT_THAT(LoadWith("---\nseed: 1"), FailsWith(":8: more follows the end"));
  EXPECT_THAT(LoadWith("precision: |\n  half"), FailsWith("is 'half\\n'; use one of"));
}

TEST_F(JobFile, MicroBatchDoesNotDivide_SuggestsADivisor) {
  EXPECT_THAT(
      Load(absl::StrReplaceAll(kJob, {{"32", "48"}})),
      FailsWith(":7: micro_batch 48 does not divide global_batch 128; use a divisor, such as 32"));
}

TEST_F(JobFile, KeyOfAnotherKind_IsRefused) {
  EXPECT_THAT(Load(kJob, {"model.heads=2"}), FailsWith("model.heads does not apply to a cnn"));
  EXPECT_THAT(Load(kJob, {"optimizer.momentum=0.9"}), FailsWith("does not apply to adamw"));
  EXPECT_THAT(Load("command: [./train]\nseed: 1\n"),
              FailsWith(":2: seed does not apply to a job with a command"));
}

TEST_F(JobFile, Overrides_ApplyInOrderAndKeepTextAsText) {
  const auto spec = Load(kJob, {"model={kind: mlp}", "model.hidden=[3, 4]", "name=a: b #c",
                                "seed=1", "seed=2", "micro_batch=null"});
  ASSERT_THAT(spec, IsOk());
  EXPECT_THAT(spec->model().hidden(), ElementsAre(3, 4));
  EXPECT_EQ(spec->name(), "a: b #c");
  EXPECT_EQ(spec->seed(), 2);
  EXPECT_EQ(spec->micro_batch(), 128);
  EXPECT_THAT(
      Load(kJob, {"optimiser.lr=1"}),
      FailsWith("--set 'optimiser.lr=1': unknown key 'optimiser'; did you mean 'optimizer'?"));
  EXPECT_THAT(Load(kJob, {"epochs"}), FailsWith("KEY=VALUE"));
  EXPECT_THAT(Load(kJob, {"optimizer.lr="}), FailsWith("the value is empty"));
}

TEST(Json, Event_IsFlatWithPlainNumbers) {
  v1::Event event;
  event.set_job("j");
  event.set_seq(3);
  event.set_time(1.5);
  event.mutable_epoch()->mutable_eval()->set_samples(10);
  auto& values = *event.mutable_epoch()->mutable_eval()->mutable_values();
  values["loss"] = std::numeric_limits<double>::infinity();
  values["accuracy"] = 0;
  EXPECT_EQ(EventToJson(event),
            R"({"event":"epoch","job":"j","seq":3,"time":1.5,"epoch":0,"samples":0,)"
            R"("eval":{"samples":10,"accuracy":0.0,"loss":null}})");
}

TEST(Progress, Line_ShowsSpeedAndFitsTheTerminal) {
  Progress progress;
  v1::Event event;
  event.mutable_generation()->set_total_steps(100);
  progress.Update(event);
  for (int step = 49; step <= 50; ++step) {
    event.set_time(2.0 * step);
    event.mutable_step()->set_step(step);
    event.mutable_step()->set_samples(64);
    event.mutable_step()->set_loss(0.5);
    progress.Update(event);
  }
  const std::string text = "step 50/100  epoch 0  loss 0.5000  32 samples/s  1:40 left";
  EXPECT_EQ(progress.Line(0), text);
  EXPECT_EQ(progress.Line(static_cast<int>(text.size()) + 8), "███░░░ " + text);
  EXPECT_EQ(progress.Line(12), "step 50/100");
}

}  // namespace
}  // namespace lockstep::client
