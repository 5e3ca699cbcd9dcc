#include "daemon/config_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "daemon/config_value.h"
#include "daemon/ledger/names.h"
#include "daemon/quantities.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/limits.h"

namespace gpumemd {
namespace {

using Value = ConfigValue;

// In the order of LogLevel.
constexpr std::array kLogLevels = {"debug", "info", "warning", "error"};

// "host", kAnyGpu or a UUID, as the policy spells them.
absl::StatusOr<std::string> ReadDevice(const std::string& text,
                                       const Value& place) {
  std::string lower = absl::AsciiStrToLower(text);
  if (lower == kHostDevice || lower == kAnyGpu) return lower;
  constexpr std::string_view kShape =
      "gpu-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  if (std::ranges::equal(lower, kShape, [](char c, char shape) {
        return shape == 'x' ? absl::ascii_isxdigit(c) : c == shape;
      })) {
    return "GPU" + lower.substr(3);
  }
  return place.Error(Quote(text) +
                     " is no device; write host, gpu (for every GPU), or a "
                     "whole UUID from `nvidia-smi -L`, since indices change");
}

absl::Status ReadQuotas(const Value& table, TenantPolicy& policy) {
  const absl::StatusOr<std::vector<std::string>> keys = table.Keys();
  if (!keys.ok()) {
    return table.Error(R"(must name its devices, as { gpu = "50%" } does)");
  }
  std::map<std::string, Size> quotas;
  for (const std::string& key : *keys) {
    ASSIGN_OR_RETURN(const std::string device, ReadDevice(key, table[key]));
    if (quotas.contains(device)) {
      return table[key].Error(device + " has two quotas; remove one");
    }
    ASSIGN_OR_RETURN(quotas[device], table[key].AsSize());
  }
  // A tenant's quota for every GPU beats a default for one of them.
  for (const auto& [device, size] : policy.quotas) {
    if (device == kHostDevice || !quotas.contains(kAnyGpu)) {
      quotas.emplace(device, size);
    }
  }
  policy.quotas = std::move(quotas);
  return absl::OkStatus();
}

// Overrides `policy`. `keys` are the table's others.
absl::Status ReadPolicy(const Value& table, std::vector<std::string> keys,
                        TenantPolicy& policy) {
  keys.insert(keys.end(), {"devices", "quota", "max_pools", "max_segments",
                           "max_connections"});
  RETURN_IF_ERROR(table.CheckKeys(keys));
  if (table["devices"].present()) policy.devices.emplace();
  for (const Value& item : table["devices"].Items()) {
    ASSIGN_OR_RETURN(const std::string text, item.AsText());
    ASSIGN_OR_RETURN(std::string device, ReadDevice(text, item));
    policy.devices->insert(std::move(device));
  }
  RETURN_IF_ERROR(ReadQuotas(table["quota"], policy));
  RETURN_IF_ERROR(table["max_pools"].Into(policy.max_pools, &Value::AsCount));
  RETURN_IF_ERROR(
      table["max_segments"].Into(policy.max_segments, &Value::AsCount));
  return table["max_connections"].Into(policy.max_connections, &Value::AsCount);
}

absl::Status ReadTenants(const Value& tables, Config& config) {
  // Each user, group and directory stands for one tenant.
  std::map<std::string, std::string> owners;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, tables.Keys());
  for (const std::string& name : names) {
    const Value table = tables[name];
    if (const absl::Status valid = CheckTenantId(name); !valid.ok()) {
      return table.Error(MessageOf(valid));
    }
    const auto claim = [&](const Value& place, const std::string& what) {
      const std::string& owner = owners.emplace(what, name).first->second;
      if (owner == name) return absl::OkStatus();
      return place.Error(absl::StrFormat(
          "%s belongs to tenant %s too; remove it from one of them", what,
          owner));
    };
    TenantConfig& tenant = config.tenants[name];
    tenant.policy = config.defaults;
    RETURN_IF_ERROR(ReadPolicy(table, {"users", "groups", "socket_directory"},
                               tenant.policy));
    for (const Value& item : table["users"].Items()) {
      ASSIGN_OR_RETURN(const uint32_t uid, item.AsUser());
      RETURN_IF_ERROR(claim(item, "user " + std::to_string(uid)));
      tenant.uids.insert(uid);
    }
    for (const Value& item : table["groups"].Items()) {
      ASSIGN_OR_RETURN(const uint32_t gid, item.AsGroup());
      RETURN_IF_ERROR(claim(item, "group " + std::to_string(gid)));
      tenant.gids.insert(gid);
    }
    if (const Value path = table["socket_directory"]; path.present()) {
      ASSIGN_OR_RETURN(tenant.socket_directory, path.AsPath());
      RETURN_IF_ERROR(claim(path, Quote(tenant.socket_directory)));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadAdmin(const Value& table, Config& config) {
  RETURN_IF_ERROR(table.CheckKeys({"group", "tcp"}));
  RETURN_IF_ERROR(table["group"].Into(config.admin_group, &Value::AsGroup));
  const Value tcp = table["tcp"];
  if (!tcp.present()) return absl::OkStatus();
  const std::vector<std::string> keys = {"address", "certificate",
                                         "private_key", "client_ca"};
  RETURN_IF_ERROR(tcp.CheckKeys(keys));
  for (const std::string& key : keys) {
    if (tcp[key].present()) continue;
    return tcp.Error("add " + key +
                     "; admin over TCP needs an address and mutual TLS");
  }
  AdminTcpConfig& result = config.admin_tcp.emplace();
  ASSIGN_OR_RETURN(result.address, tcp["address"].AsAddress());
  ASSIGN_OR_RETURN(result.certificate, tcp["certificate"].AsPath());
  ASSIGN_OR_RETURN(result.private_key, tcp["private_key"].AsPath());
  ASSIGN_OR_RETURN(result.client_ca, tcp["client_ca"].AsPath());
  return absl::OkStatus();
}

absl::Status ReadSpares(const Value& list, Config& config) {
  constexpr size_t kMostSpares = 256;
  for (const Value& item : list.Items()) {
    ASSIGN_OR_RETURN(const Size size, item.AsSize());
    if (size.bytes == 0 || size.bytes > kMaxSegmentBytes) {
      return item.Error(R"(must hold sizes of segments, such as "400MiB")");
    }
    if (config.spares.size() == kMostSpares) {
      return item.Error(absl::StrFormat("may list %d at most", kMostSpares));
    }
    config.spares.push_back(size.bytes);
  }
  return absl::OkStatus();
}

absl::Status ReadLogLevel(const Value& value, Config& config) {
  if (!value.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, value.AsText());
  const auto* found =
      std::ranges::find(kLogLevels, absl::AsciiStrToLower(text),
                        [](const char* level) { return std::string(level); });
  if (found == kLogLevels.end()) {
    return value.Error(Quote(text) +
                       " is no level; write debug, info, warning or error");
  }
  config.log_level = static_cast<LogLevel>(found - kLogLevels.begin());
  return absl::OkStatus();
}

absl::StatusOr<toml::table> ParseToml(std::string_view text,
                                      const std::string& path) {
  const auto error = [&](size_t line, const std::string& fault) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s:%d: %s", Printable(path), line, fault));
  };
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return error(1, "this is UTF-16; save the file as UTF-8");
  }
  const std::vector<std::string> lines =
      absl::StrSplit(absl::string_view(text.data(), text.size()), '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].find('\r') < lines[i].find_last_not_of('\r') + 1) {
      return error(i + 1, "a line ends in CR alone; save it with LF or CRLF");
    }
    // The parser recurses once for each part of a dotted key.
    if (std::ranges::count(lines[i], '.') > 200) {
      return error(i + 1, "the line has over 200 dots; break it up");
    }
  }
  try {
    return toml::parse(text, std::string_view(path));
  } catch (const toml::parse_error& fault) {
    const size_t line =
        std::clamp<size_t>(fault.source().begin.line, 1, lines.size());
    return error(
        line,
        absl::StrFormat(
            R"(%s is not TOML (%s); write key = "value", in UTF-8 )"
            "and with straight quotes",
            Quote(std::string(absl::StripAsciiWhitespace(lines[line - 1]))),
            Printable(fault.description())));
  }
}

template <typename Range, typename Convert = std::identity>
toml::array ArrayOf(const Range& range, Convert convert = {}) {
  toml::array array;
  for (const auto& item : range) array.push_back(convert(item));
  return array;
}

toml::table TableOf(const TenantPolicy& policy) {
  toml::table quota;
  for (const auto& [device, size] : policy.quotas) {
    quota.insert(device, FormatSize(size));
  }
  quota.is_inline(true);
  return toml::table{
      {"devices", ArrayOf(policy.devices.value_or(
                      std::set<std::string>{kHostDevice, kAnyGpu}))},
      {"quota", std::move(quota)},
      {"max_pools", policy.max_pools},
      {"max_segments", policy.max_segments},
      {"max_connections", policy.max_connections}};
}

std::string FormatIdleSleep(absl::Duration duration) {
  if (duration == absl::InfiniteDuration()) return "never";
  return duration < absl::Milliseconds(1) ? "0s"
                                          : absl::FormatDuration(duration);
}

}  // namespace

absl::StatusOr<Config> ParseConfig(std::string_view text,
                                   const std::string& path) {
  ASSIGN_OR_RETURN(const toml::table document, ParseToml(text, path));
  const Value root(&document, "");
  RETURN_IF_ERROR(
      root.CheckKeys({"host_budget", "idle_sleep", "spares", "admit_unlisted",
                      "log_level", "admin", "metrics", "defaults", "tenants"}));
  Config config;
  RETURN_IF_ERROR(root["host_budget"].Into(config.host_budget, &Value::AsSize));
  RETURN_IF_ERROR(
      root["idle_sleep"].Into(config.idle_sleep, &Value::AsDuration));
  RETURN_IF_ERROR(ReadSpares(root["spares"], config));
  RETURN_IF_ERROR(
      root["admit_unlisted"].Into(config.admit_unlisted, &Value::AsBool));
  RETURN_IF_ERROR(ReadLogLevel(root["log_level"], config));
  RETURN_IF_ERROR(ReadAdmin(root["admin"], config));
  RETURN_IF_ERROR(root["metrics"].CheckKeys({"address"}));
  RETURN_IF_ERROR(root["metrics"]["address"].Into(config.metrics_address,
                                                  &Value::AsAddress));
  RETURN_IF_ERROR(ReadPolicy(root["defaults"], {}, config.defaults));
  RETURN_IF_ERROR(ReadTenants(root["tenants"], config));
  return config;
}

absl::StatusOr<Config> LoadConfig(const std::string& path) {
  constexpr off_t kLargest = 1 << 20;
  // A pipe could not be read again, and would stall a reload.
  if (struct stat file{}; stat(path.c_str(), &file) == 0 &&
                          (!S_ISREG(file.st_mode) || file.st_size > kLargest)) {
    return absl::InvalidArgumentError(
        Quote(path) + " is no regular file of up to 1 MiB; check --config");
  }
  const absl::StatusOr<std::string> text = ReadFile(path);
  RETURN_IF_ERROR(WithContext(text.status(), "check --config"));
  return ParseConfig(*text, path);
}

std::string FormatConfig(const Config& config) {
  toml::table root{
      {"host_budget", FormatSize(config.host_budget)},
      {"idle_sleep", FormatIdleSleep(config.idle_sleep)},
      {"spares", ArrayOf(config.spares,
                         [](uint64_t bytes) { return FormatSize({bytes}); })},
      {"admit_unlisted", config.admit_unlisted},
      {"log_level", kLogLevels.at(static_cast<size_t>(config.log_level))},
      {"defaults", TableOf(config.defaults)}};
  toml::table admin;
  if (config.admin_group) admin.insert("group", *config.admin_group);
  if (const auto& tcp = config.admin_tcp) {
    admin.insert("tcp", toml::table{{"address", tcp->address},
                                    {"certificate", tcp->certificate},
                                    {"private_key", tcp->private_key},
                                    {"client_ca", tcp->client_ca}});
  }
  if (!admin.empty()) root.insert("admin", std::move(admin));
  if (!config.metrics_address.empty()) {
    root.insert("metrics", toml::table{{"address", config.metrics_address}});
  }
  toml::table tenants;
  for (const auto& [name, tenant] : config.tenants) {
    toml::table table = TableOf(tenant.policy);
    table.insert("users", ArrayOf(tenant.uids));
    table.insert("groups", ArrayOf(tenant.gids));
    if (!tenant.socket_directory.empty()) {
      table.insert("socket_directory", tenant.socket_directory);
    }
    tenants.insert(name, std::move(table));
  }
  if (!tenants.empty()) root.insert("tenants", std::move(tenants));
  std::ostringstream text;
  text << toml::toml_formatter(root, toml::format_flags::none) << '\n';
  return text.str();
}

}  // namespace gpumemd
