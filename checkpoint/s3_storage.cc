// This file implements Storage for S3, and for any server that speaks its protocol. It is built as
// a library of its own, which storage.cc loads on first use.

#include <aws/core/Aws.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/utils/HashingUtils.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <set>

#include <absl/functional/function_ref.h>
#include <absl/log/log.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "checkpoint/storage.h"
#include "common/base/status.h"
#include "common/net/protocol.h"

namespace lockstep::checkpoint {
namespace {

namespace model = Aws::S3::Model;

constexpr size_t kPartBytes = 16U << 20U;
constexpr size_t kMostParts = 10'000;  // S3 allows no more in one upload.
constexpr size_t kPartsAtOnce = 4;
// The pause between retries starts at twice kRetryMilliseconds and doubles, so a request is given
// up after about three seconds. The coordinator then has the whole save tried again.
constexpr int kRetries = 4;
constexpr int kRetryMilliseconds = 100;

class LoggedRetries final : public Aws::Client::DefaultRetryStrategy {
 public:
  LoggedRetries() : DefaultRetryStrategy(kRetries, kRetryMilliseconds) {}

  bool ShouldRetry(const Aws::Client::AWSError<Aws::Client::CoreErrors>& error,
                   long retries) const override {
    if (!DefaultRetryStrategy::ShouldRetry(error, retries)) return false;
    VLOG(1) << "retrying a request to S3: " << absl::CEscape(error.GetMessage());
    return true;
  }
};

// A Place is an "s3://BUCKET/KEY", and makes the requests for it.
struct Place {
  explicit Place(std::string_view location) : name(location) {
    std::tie(bucket, key) = std::pair<std::string, std::string>(
        absl::StrSplit(absl::StripPrefix(location, "s3://"), absl::MaxSplits('/', 1)));
  }

  template <typename Request>
  Request Object() const {
    Request request;
    request.SetBucket(bucket);
    request.SetKey(key);
    return request;
  }

  template <typename Request>
  Request Listing() const {
    Request request;
    request.SetBucket(bucket);
    request.SetPrefix(key);
    return request;
  }

  std::string name;
  std::string bucket;
  std::string key;
};

std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

// Remembers what each thread's last request was signed with. When the SDK gets no credentials, it
// sends the request unsigned, and the server answers just as it would for wrong credentials.
class WatchedCredentials final : public Aws::Auth::AWSCredentialsProvider {
 public:
  enum class Kind : uint8_t { kLasting, kTemporary, kNone };

  explicit WatchedCredentials(const Aws::S3::S3ClientConfiguration& config)
      : chain_(config.credentialProviderConfig) {}

  Aws::Auth::AWSCredentials GetAWSCredentials() override {
    Aws::Auth::AWSCredentials credentials = chain_.GetAWSCredentials();
    last = credentials.GetSessionToken().empty() ? Kind::kLasting : Kind::kTemporary;
    if (credentials.IsEmpty()) last = Kind::kNone;
    return credentials;
  }

  static inline thread_local Kind last = Kind::kLasting;

 private:
  Aws::Auth::DefaultAWSCredentialsProviderChain chain_;
};

// Returns an error if this thread's request was denied for want of valid credentials.
absl::Status CheckCredentials(const Aws::S3::S3Error& error) {
  using Kind = WatchedCredentials::Kind;
  const int http = static_cast<int>(error.GetResponseCode());
  const std::string& name = error.GetExceptionName();
  // The answer to a HEAD request has no body that could name the error.
  const bool expired = WatchedCredentials::last == Kind::kTemporary && http == 400 &&
                       (name.empty() || name == "ExpiredToken" || name == "TokenRefreshRequired");
  if (!expired && (WatchedCredentials::last != Kind::kNone || (http != 401 && http != 403)))
    return absl::OkStatus();
  const std::string service =
      FirstVariable({"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                     "AWS_WEB_IDENTITY_TOKEN_FILE"});
  if (!service.empty())
    return absl::UnavailableError("the service for the AWS credentials gave no valid ones");
  return absl::UnauthenticatedError("check the AWS credentials, which are missing or have expired");
}

template <typename Outcome>
absl::Status Check(const Outcome& outcome, std::string_view action, const Place& place) {
  if (outcome.IsSuccess()) return absl::OkStatus();
  const auto& error = outcome.GetError();
  RETURN_IF_ERROR(
      WithContext(CheckCredentials(error), absl::StrCat("cannot ", action, " ", place.name)));
  const int http = static_cast<int>(error.GetResponseCode());
  auto code = absl::StatusCode::kFailedPrecondition;
  if (error.ShouldRetry() || http >= 500 || http < 300) {
    code = absl::StatusCode::kUnavailable;
  } else if (http == 404 && error.GetErrorType() != Aws::S3::S3Errors::NO_SUCH_BUCKET) {
    code = absl::StatusCode::kNotFound;
  }
  const char* advice = http == 401 || http == 403 ? "; check the AWS credentials" : "";
  return {code, absl::StrCat("cannot ", action, " ", place.name, ": ", error.GetMessage(),
                             http > 0 ? absl::StrCat(" (HTTP ", http, ")") : "", advice)};
}

// Transfers parts 0 to `count` - 1, a few at once, until one fails.
absl::Status ForEachPart(size_t count, absl::FunctionRef<absl::Status(size_t)> transfer) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    absl::Status status;
    for (size_t part = 0; status.ok() && (part = next++) < count;) status = transfer(part);
    next = count;
    return status;
  };
  std::vector<std::future<absl::Status>> helpers;
  while (helpers.size() + 1 < std::min(count, kPartsAtOnce))
    helpers.push_back(std::async(std::launch::async, work));
  absl::Status status = work();
  for (auto& helper : helpers) status.Update(helper.get());
  return status;
}

// Gives `request` the `size` bytes of `pieces` from `offset` on, or as many as there are.
template <typename Request>
void SetBody(Request& request, std::span<const std::string_view> pieces, size_t offset,
             size_t size) {
  std::string bytes;
  for (std::string_view piece : pieces) {
    const size_t skipped = std::min(offset, piece.size());
    offset -= skipped;
    bytes += piece.substr(skipped, size - bytes.size());
  }
  using Aws::Utils::HashingUtils;
  request.SetContentMD5(HashingUtils::Base64Encode(HashingUtils::CalculateMD5(bytes)));
  request.SetContentLength(std::ssize(bytes));
  request.SetBody(std::make_shared<std::stringstream>(std::move(bytes)));
}

Aws::S3::S3ClientConfiguration Configure() {
  Aws::S3::S3ClientConfiguration config;
  config.endpointOverride = FirstVariable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  // Other servers rarely have a host name for each bucket, or know the newer checksums.
  config.useVirtualAddressing = config.endpointOverride.empty();
  config.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  config.retryStrategy = std::make_shared<LoggedRetries>();
  config.connectTimeoutMs = 3'000;
  config.requestTimeoutMs = 20'000;  // This limits the time without any progress.
  // A wheel's libcurl would look for certificates where the machine that built it had them.
  config.caFile = FirstVariable({"AWS_CA_BUNDLE", "SSL_CERT_FILE"});
  for (const char* file :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"}) {
    if (config.caFile.empty() && access(file, R_OK) == 0) config.caFile = file;
  }
  return config;
}

class S3Storage final : public Storage {
 public:
  explicit S3Storage(const Aws::S3::S3ClientConfiguration& config)
      : client_(std::make_shared<WatchedCredentials>(config), nullptr, config) {}

  absl::Status Prepare(const std::string& folder) const override {
    const std::string probe = Within(folder, ".lockstep-" + RandomToken());
    RETURN_IF_ERROR(Write(probe, {}, IgnoreProgress));
    return Remove(probe);
  }

  absl::Status Write(const std::string& file, std::span<const std::string_view> pieces,
                     const Progress& progress) const override {
    const Place place(file);
    size_t size = 0;
    for (const std::string_view piece : pieces) size += piece.size();
    if (size > kPartBytes) return WriteInParts(place, pieces, size, progress);
    progress(size);
    auto request = place.Object<model::PutObjectRequest>();
    SetBody(request, pieces, 0, size);
    return Check(client_.PutObject(request), "write", place);
  }

  absl::StatusOr<Blob> Read(const std::string& file, const Progress& progress) const override {
    const Place place(file);
    const auto head = client_.HeadObject(place.Object<model::HeadObjectRequest>());
    RETURN_IF_ERROR(Check(head, "read", place));
    const size_t size = head.GetResult().GetContentLength();
    const std::shared_ptr<char[]> bytes(new (std::nothrow) char[size]);
    if (bytes == nullptr) return absl::ResourceExhaustedError(file + " does not fit into memory");
    RETURN_IF_ERROR(ForEachPart((size + kPartBytes - 1) / kPartBytes, [&](size_t part) {
      progress(std::min(size, kPartsAtOnce * kPartBytes));
      const size_t offset = part * kPartBytes;
      const auto length = static_cast<std::streamsize>(std::min(kPartBytes, size - offset));
      auto request = place.Object<model::GetObjectRequest>();
      request.SetRange(absl::StrCat("bytes=", offset, "-", offset + length - 1));
      const auto outcome = client_.GetObject(request);
      RETURN_IF_ERROR(Check(outcome, "read", place));
      return outcome.GetResult().GetBody().read(bytes.get() + offset, length)
                 ? absl::OkStatus()
                 : absl::UnavailableError(absl::StrCat("the download of ", file, " was cut short"));
    }));
    return Blob{{bytes.get(), size}, bytes};
  }

  absl::StatusOr<bool> Exists(const std::string& file) const override {
    const Place place(file);
    const absl::Status status =
        Check(client_.HeadObject(place.Object<model::HeadObjectRequest>()), "look for", place);
    if (status.ok() || absl::IsNotFound(status)) return status.ok();
    return status;
  }

  absl::StatusOr<std::vector<std::string>> Folders(const std::string& folder) const override {
    const Place place(Within(folder, ""));
    ASSIGN_OR_RETURN(std::vector<std::string> keys, Keys(place, /*deep=*/false));
    ASSIGN_OR_RETURN(const std::vector<model::MultipartUpload> uploads, Uploads(place));
    for (const model::MultipartUpload& upload : uploads) keys.push_back(upload.GetKey());
    std::set<std::string> names;
    for (const std::string& key : keys) {
      const size_t slash = key.find('/', place.key.size());
      if (slash != std::string::npos)
        names.insert(key.substr(place.key.size(), slash - place.key.size()));
    }
    return std::vector(names.begin(), names.end());
  }

  absl::Status Remove(const std::string& file) const override {
    const Place place(file);
    const absl::Status status =
        Check(client_.DeleteObject(place.Object<model::DeleteObjectRequest>()), "remove", place);
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::Status RemoveFolder(const std::string& folder) const override {
    const Place place(Within(folder, ""));
    const auto name_of = [&](const std::string& key) {
      return absl::StrCat("s3://", place.bucket, "/", key);
    };
    // The parts of an unfinished upload are in no listing of objects, but are paid for.
    ASSIGN_OR_RETURN(const std::vector<model::MultipartUpload> uploads, Uploads(place));
    for (const model::MultipartUpload& upload : uploads) {
      RETURN_IF_ERROR(Abort(Place(name_of(upload.GetKey())), upload.GetUploadId()));
    }
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, Keys(place, /*deep=*/true));
    for (const std::string& key : keys) RETURN_IF_ERROR(Remove(name_of(key)));
    return absl::OkStatus();
  }

 private:
  absl::Status WriteInParts(const Place& place, std::span<const std::string_view> pieces,
                            size_t size, const Progress& progress) const {
    const auto begun =
        client_.CreateMultipartUpload(place.Object<model::CreateMultipartUploadRequest>());
    RETURN_IF_ERROR(Check(begun, "write", place));
    const std::string& upload = begun.GetResult().GetUploadId();
    const size_t part_bytes = std::max(kPartBytes, (size / kMostParts) + 1);
    std::vector<model::CompletedPart> parts((size + part_bytes - 1) / part_bytes);
    absl::Status status = ForEachPart(parts.size(), [&](size_t part) {
      progress(kPartsAtOnce * part_bytes);
      auto request = place.Object<model::UploadPartRequest>();
      request.SetUploadId(upload);
      request.SetPartNumber(static_cast<int>(part) + 1);
      SetBody(request, pieces, part * part_bytes, part_bytes);
      const auto sent = client_.UploadPart(request);
      parts[part].SetPartNumber(request.GetPartNumber());
      parts[part].SetETag(sent.GetResult().GetETag());
      return Check(sent, "write", place);
    });
    if (status.ok()) {
      auto request = place.Object<model::CompleteMultipartUploadRequest>();
      request.SetUploadId(upload);
      request.SetMultipartUpload(model::CompletedMultipartUpload().WithParts(std::move(parts)));
      status = Check(client_.CompleteMultipartUpload(request), "write", place);
    }
    if (!status.ok()) Abort(place, upload).IgnoreError();
    return status;
  }

  absl::Status Abort(const Place& place, const std::string& upload) const {
    auto request = place.Object<model::AbortMultipartUploadRequest>();
    request.SetUploadId(upload);
    const absl::Status status =
        Check(client_.AbortMultipartUpload(request), "give up the upload of", place);
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  // Returns all the keys under `folder` if `deep`, or else its own files and its folders' prefixes.
  absl::StatusOr<std::vector<std::string>> Keys(const Place& folder, bool deep) const {
    auto request = folder.Listing<model::ListObjectsV2Request>();
    if (!deep) request.SetDelimiter("/");
    for (std::vector<std::string> keys;;) {
      const auto outcome = client_.ListObjectsV2(request);
      RETURN_IF_ERROR(Check(outcome, "list", folder));
      const auto& page = outcome.GetResult();
      for (const auto& object : page.GetContents()) keys.push_back(object.GetKey());
      for (const auto& prefix : page.GetCommonPrefixes()) keys.push_back(prefix.GetPrefix());
      if (!page.GetIsTruncated()) return keys;
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
  }

  absl::StatusOr<std::vector<model::MultipartUpload>> Uploads(const Place& folder) const {
    auto request = folder.Listing<model::ListMultipartUploadsRequest>();
    for (std::vector<model::MultipartUpload> uploads;;) {
      const auto outcome = client_.ListMultipartUploads(request);
      // Without the right to list unfinished uploads, a bucket's lifecycle rule has to remove them.
      if (const absl::Status status = Check(outcome, "list", folder); !status.ok()) {
        if (absl::IsUnavailable(status)) return status;
        return uploads;
      }
      const auto& page = outcome.GetResult();
      for (const model::MultipartUpload& upload : page.GetUploads()) {
        if (upload.GetKey().starts_with(folder.key)) uploads.push_back(upload);
      }
      if (!page.GetIsTruncated()) return uploads;
      request.SetKeyMarker(page.GetNextKeyMarker());
      request.SetUploadIdMarker(page.GetNextUploadIdMarker());
    }
  }

  const Aws::S3::S3Client client_;
};

}  // namespace
}  // namespace lockstep::checkpoint

const lockstep::checkpoint::Storage* LockstepOpenS3() {
  // The SDK is never shut down, as a save may be under way when the process ends.
  Aws::InitAPI(*new Aws::SDKOptions());
  return new lockstep::checkpoint::S3Storage(lockstep::checkpoint::Configure());
}
