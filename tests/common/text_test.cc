// These tests show that names from users and their programs cannot forge a line of output, and that
// the files which users give have a size limit.

#include <absl/strings/str_cat.h>

#include "client/job/job_file.h"
#include "common/job/event_text.h"
#include "common/net/credentials.h"
#include "common/net/tokens.h"
#include "common/os/files.h"
#include "tests/support/matchers.h"

namespace lockstep::client {
namespace {

using test::FailsWith;
using test::IsOk;

TEST(Narration, AnyTextInAnEvent_StaysOnItsLine) {
  const std::string forged = "x\nsucceeded after step 9\r\x1b[2J";
  std::vector<v1::Event> events(8);
  (*events[0].mutable_metrics()->mutable_values())[forged] = 1;
  (*events[1].mutable_eval()->mutable_scores()->mutable_values())[forged] = 1;
  events[2].mutable_eval()->set_name(forged);
  events[3].mutable_checkpoint()->add_tags(forged);
  events[4].mutable_resumed()->set_path(forged);
  events[5].mutable_warning()->set_message(forged);
  events[6].mutable_generation()->set_reason(forged);
  events[7].mutable_finished()->set_error(forged);
  for (const v1::Event& event : events) {
    EXPECT_THAT(EventPrinter(/*progress_lines=*/true).LineFor(event).value(),
                testing::HasSubstr(R"(x\nsucceeded after step 9\r\x1b[2J)"));
  }
}

class LargeFile : public testing::Test {
 protected:
  std::filesystem::path Sparse(const char* name) {
    const std::filesystem::path path = folder_.path() / name;
    EXPECT_THAT(WriteFile(path, ""), IsOk());
    std::filesystem::resize_file(path, 17 << 20);
    return path;
  }

  test::TemporaryFolder folder_;
};

TEST_F(LargeFile, AsAJobFile_IsRefusedWithTheLimit) {
  EXPECT_THAT(LoadJobFile(Sparse("model.pt"), {}), FailsWith("model.pt has more than 1 MiB"));
}

TEST_F(LargeFile, AsCredentials_IsRefusedWithTheLimit) {
  EXPECT_THAT(ReadGrants(Sparse(kTokensFile)), FailsWith("more than 16 MiB"));
  Sparse(kTokenFile);
  EXPECT_THAT(Credentials::Find({"127.0.0.1", 1}, folder_.path()), FailsWith("more than 16 MiB"));
  Sparse(kAuthorityFile);
  EXPECT_THAT(TlsFiles::Read(folder_.path()), FailsWith("more than 16 MiB"));
}

TEST_F(LargeFile, MadeOfAliases_IsRefusedBeforeItIsExpanded) {
  std::string text = absl::StrCat("command: [&a ", std::string(100'000, 'x'));
  for (int copy = 0; copy < 100; ++copy) text += ", *a";
  ASSERT_THAT(WriteFile(folder_.path() / "job.yaml", text + "]\n"), IsOk());
  EXPECT_THAT(LoadJobFile(folder_.path() / "job.yaml", {}), FailsWith("aliases"));
}

}  // namespace
}  // namespace lockstep::client
