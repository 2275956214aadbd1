// These tests cover how common/ checks addresses, text and shipped code.

#include "common/base/text.h"
#include "common/job/code.h"
#include "common/net/address.h"
#include "tests/support/matchers.h"

namespace lockstep {
namespace {

using test::FailsWith;
using test::IsOk;
using testing::Not;

TEST(Address, Parse_TakesHostAndPortOnly) {
  EXPECT_EQ(Address::Parse("[::1]:80")->host, "::1");
  EXPECT_EQ(Address::Parse("[::1]:80")->ToString(), "[::1]:80");
  for (const char* text : {"host", ":80", "host:", "host:65536", "::1:80", "http://host:80"}) {
    EXPECT_THAT(Address::Parse(text), Not(IsOk())) << text;
  }
  EXPECT_TRUE(IsLoopback("127.0.0.2").value());
  EXPECT_FALSE(IsLoopback("0.0.0.0").value());
  EXPECT_FALSE(IsLoopback("::").value());
}

TEST(Text, ValidUtf8_ReplacesOnlyWhatIsNot) {
  EXPECT_EQ(ValidUtf8("é✓😀"), "é✓😀");
  EXPECT_EQ(ValidUtf8("caf\xE9!"), "caf\uFFFD!");
  EXPECT_EQ(ValidUtf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");
}

TEST(Code, EntryThatCouldLandOutsideItsFolder_IsRefused) {
  const auto check = [](const std::string& path) {
    v1::Code code;
    code.add_entries()->set_path("folder");
    v1::CodeEntry& link = *code.add_entries();
    link.set_path("link");
    link.set_target("/tmp");
    v1::CodeEntry& file = *code.add_entries();
    file.set_path(path);
    file.set_contents("");
    return CheckCode(code);
  };
  EXPECT_THAT(check("folder/file"), IsOk());
  for (const char* path :
       {"link/file", "link", "/file", "../file", "folder/../../file", "other/file", ""}) {
    EXPECT_THAT(check(path), FailsWith("entry")) << path;
  }
}

}  // namespace
}  // namespace lockstep
