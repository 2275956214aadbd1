#include "client/launch/rendezvous.h"

#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep::client {
namespace {

// These are torchrun's defaults.
constexpr int kStaticPort = 29500;
constexpr int kC10dPort = 29400;
constexpr absl::Duration kJoinTimeout = absl::Seconds(600);
constexpr int kKeepAliveSeconds = 5;
constexpr int kKeepAliveAttempts = 3;

constexpr double kLongestWaitSeconds = 1e6;

// The port is optional, and an IPv6 address is in brackets.
absl::StatusOr<Address> ParseEndpoint(std::string_view text, int default_port) {
  text = absl::StripAsciiWhitespace(text);
  const bool has_port = text.find(':') != std::string_view::npos && !text.ends_with(']');
  return Address::Parse(has_port ? std::string(text) : absl::StrCat(text, ":", default_port));
}

absl::StatusOr<Address> FindEndpoint(const NodeFlags& flags, bool is_static) {
  if (is_static && flags.rdzv_endpoint.empty()) {
    std::string_view host = flags.master_addr;
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    return Address{host.empty() ? "127.0.0.1" : std::string(host),
                   flags.master_port.value_or(kStaticPort)};
  }
  absl::StatusOr<Address> endpoint =
      ParseEndpoint(flags.rdzv_endpoint.empty() ? "localhost" : flags.rdzv_endpoint,
                    is_static ? flags.master_port.value_or(kStaticPort) : kC10dPort);
  if (!endpoint.ok()) return WithContext(endpoint.status(), "--rdzv-endpoint");
  return endpoint;
}

// The keys that are not read here tune torchrun's own store.
absl::Status ApplyConf(std::string_view conf, Rendezvous& rendezvous) {
  const bool is_static = rendezvous.node.fixed_ranks();
  int interval = kKeepAliveSeconds;
  int attempts = kKeepAliveAttempts;
  for (const std::string_view entry : absl::StrSplit(conf, ',', absl::SkipWhitespace())) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const std::string_view key = absl::StripAsciiWhitespace(parts.first);
    const std::string_view value = absl::StripAsciiWhitespace(parts.second);
    const auto fault = [&](std::string_view advice) {
      return BadInput("--rdzv-conf has '", entry, "'; ", advice);
    };
    if (key.empty() || value.empty()) return fault("write KEY=VALUE,KEY=VALUE");
    if (key == "timeout" || key == "join_timeout" || key == "last_call_timeout") {
      double seconds = 0;
      if (!absl::SimpleAtod(value, &seconds) || !(seconds >= 0)) return fault("give seconds");
      const absl::Duration time = absl::Seconds(std::min(seconds, kLongestWaitSeconds));
      if (key == "last_call_timeout") rendezvous.last_call = time;
      if (key == (is_static ? "timeout" : "join_timeout")) rendezvous.timeout = time;
    } else if (key == "keep_alive_interval" || key == "keep_alive_max_attempt") {
      int& number = key == "keep_alive_interval" ? interval : attempts;
      if (!absl::SimpleAtoi(value, &number) || number < 1)
        return fault("give a whole number from 1 up");
      rendezvous.heartbeat_timeout = attempts * absl::Seconds(interval);
    } else if (key == "is_host" && !is_static) {
      if (!absl::SimpleAtob(value, &rendezvous.hosts.emplace())) return fault("give 1 or 0");
    } else if (key == "store_type" && value != "tcp") {
      return fault("the nodes meet over TCP only, so give a HOST:PORT as --rdzv-endpoint");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<Rendezvous>> Rendezvous::FromFlags(const NodeFlags& flags) {
  ASSIGN_OR_RETURN(const NodeRange range, NodeRange::Parse(flags.nnodes));
  if (flags.standalone) {
    if (range.least == 1) return std::nullopt;
    return BadInput("--standalone is for one node, but --nnodes is ", flags.nnodes,
                    "; give --master-addr or --rdzv-endpoint in its place");
  }
  const bool is_static = flags.rdzv_backend.empty() || flags.rdzv_backend == "static";
  if (is_static && flags.node_rank >= range.most) {
    return BadInput("--node-rank is ", flags.node_rank,
                    ", but must be less than --nnodes, which is ", range.most);
  }
  if (range.most == 1) return std::nullopt;
  if (!is_static && flags.rdzv_backend != "c10d") {
    return BadInput("--rdzv-backend is ", flags.rdzv_backend,
                    ", but Lockstep's nodes meet at one of their own; give c10d, and that node's "
                    "HOST:PORT as --rdzv-endpoint");
  }

  Rendezvous rendezvous;
  ASSIGN_OR_RETURN(rendezvous.endpoint, FindEndpoint(flags, is_static));
  if (rendezvous.endpoint.port == 0) {
    if (!is_static && range.least == 1) return std::nullopt;
    return BadInput("the other nodes cannot find port 0 of ", rendezvous.endpoint.host,
                    "; give them all the same free port");
  }
  v1::LaunchNode& node = rendezvous.node;
  node.set_fixed_ranks(is_static);
  node.set_node_rank(flags.node_rank);
  // torchrun's static rendezvous always waits for the most nodes.
  node.set_min_nodes(is_static ? range.most : range.least);
  node.set_max_nodes(range.most);
  node.set_rdzv_id(flags.rdzv_id.empty() ? "none" : ValidUtf8(flags.rdzv_id));
  if (is_static) rendezvous.hosts = flags.node_rank == 0;
  if (!is_static) rendezvous.timeout = kJoinTimeout;
  RETURN_IF_ERROR(ApplyConf(flags.rdzv_conf, rendezvous));
  return rendezvous;
}

}  // namespace lockstep::client
