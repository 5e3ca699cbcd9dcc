#include "daemon/config_value.h"

#include <grp.h>
#include <pwd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/quantities.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// `find` is getpwnam_r or getgrnam_r, and `id` the field wanted of its entry.
template <typename Entry, typename Find>
std::optional<uint32_t> IdOf(const std::string& name, Find find,
                             uint32_t Entry::* id) {
  if (uint32_t number = 0; absl::SimpleAtoi(name, &number)) {
    // The kernel takes -1 for "none".
    return number == UINT32_MAX ? std::nullopt : std::optional(number);
  }
  if (!IsPlainText(name) || name.size() > 256) return std::nullopt;
  std::vector<char> buffer(4096);
  Entry entry{};
  Entry* found = nullptr;
  while (find(name.c_str(), &entry, buffer.data(), buffer.size(), &found) ==
         ERANGE) {
    buffer.resize(buffer.size() * 2);
  }
  return found == nullptr ? std::nullopt : std::optional(entry.*id);
}

bool IsHost(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  return !host.empty() && std::ranges::all_of(host, [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == (bracketed ? ':' : '-');
  });
}

}  // namespace

ConfigValue ConfigValue::operator[](std::string_view key) const {
  const toml::table* table = present() ? node_->as_table() : nullptr;
  return {table == nullptr ? nullptr : table->get(key),
          (key_.empty() ? "" : key_ + ".") + Printable(key.substr(0, 80))};
}

absl::Status ConfigValue::Error(std::string_view fault) const {
  const toml::source_region& source = node_->source();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s:%d: %s: %s", Printable(*source.path),
                      source.begin.line, key_, fault));
}

absl::Status ConfigValue::CheckKeys(
    const std::vector<std::string>& known) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, Keys());
  for (const std::string& key : keys) {
    if (std::ranges::find(known, key) != known.end()) continue;
    return (*this)[key].Error(absl::StrFormat(
        "unknown key; the keys %s are %s",
        key_.empty() ? "of the top level" : "under [" + key_ + "]",
        absl::StrJoin(known, ", ")));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ConfigValue::Keys() const {
  std::vector<std::string> keys;
  if (!present()) return keys;
  if (!node_->is_table()) {
    return Error("must be a table; write [" + key_ + "] and its keys below");
  }
  for (const auto& [key, value] : *node_->as_table()) {
    keys.emplace_back(key.str());
  }
  return keys;
}

std::vector<ConfigValue> ConfigValue::Items() const {
  if (!present()) return {};
  if (!node_->is_array()) return {*this};
  std::vector<ConfigValue> items;
  for (const toml::node& item : *node_->as_array()) {
    items.emplace_back(&item, key_);
  }
  return items;
}

absl::StatusOr<std::string> ConfigValue::Scalar(
    const std::string& wanted) const {
  if (node_->is_string()) return node_->as_string()->get();
  if (node_->is_integer()) return std::to_string(node_->as_integer()->get());
  return Error("must be " + wanted);
}

absl::StatusOr<std::string> ConfigValue::AsText() const {
  ASSIGN_OR_RETURN(std::string text, Scalar("text in quotes"));
  absl::StripAsciiWhitespace(&text);
  if (text.empty() || !IsPlainText(text)) {
    return Error("must be text without control characters, and not empty");
  }
  return text;
}

absl::StatusOr<bool> ConfigValue::AsBool() const {
  if (node_->is_boolean()) return node_->as_boolean()->get();
  return Error("must be true or false, without quotes");
}

absl::StatusOr<uint32_t> ConfigValue::AsCount() const {
  const std::string wanted = "a whole number from 0 to 4294967295";
  ASSIGN_OR_RETURN(const std::string text, Scalar(wanted));
  uint32_t count = 0;
  if (!absl::SimpleAtoi(text, &count)) return Error("must be " + wanted);
  return count;
}

absl::StatusOr<Size> ConfigValue::AsSize() const {
  ASSIGN_OR_RETURN(const std::string text,
                   Scalar(R"(a size in quotes, such as "8GiB" or "50%")"));
  const absl::StatusOr<Size> size = ParseSize(text);
  return size.ok() ? size : Error(MessageOf(size.status()));
}

absl::StatusOr<absl::Duration> ConfigValue::AsDuration() const {
  ASSIGN_OR_RETURN(const std::string text,
                   Scalar(R"(a duration in quotes, such as "10m" or "never")"));
  const absl::StatusOr<absl::Duration> duration = ParseDuration(text);
  return duration.ok() ? duration
                       : Error(MessageOf(duration.status()) + "; or never");
}

absl::StatusOr<std::string> ConfigValue::AsPath() const {
  ASSIGN_OR_RETURN(const std::string text, AsText());
  if (text.starts_with('~') || text.starts_with('$')) {
    return Error("no shell expands " + Quote(text) + "; write the path out");
  }
  const std::filesystem::path file(*node_->source().path);
  std::string path = (file.parent_path() / text).lexically_normal();
  if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

absl::StatusOr<std::string> ConfigValue::AsAddress() const {
  ASSIGN_OR_RETURN(const std::string text, AsText());
  const size_t colon = text.rfind(':');
  const std::string host = text.substr(0, colon);
  int port = 0;
  if (colon == std::string::npos || !IsHost(host) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 1 ||
      port > 65535) {
    return Error(Quote(text) +
                 " is not HOST:PORT; the host is 127.0.0.1 for this machine "
                 "alone, or 0.0.0.0 for every interface");
  }
  return host + ":" + std::to_string(port);
}

absl::StatusOr<uint32_t> ConfigValue::AsUser() const {
  ASSIGN_OR_RETURN(const std::string name, AsText());
  if (const auto id = IdOf(name, getpwnam_r, &passwd::pw_uid)) return *id;
  return Error("there is no user " + Quote(name) +
               "; give a name that `id` knows, or a number");
}

absl::StatusOr<uint32_t> ConfigValue::AsGroup() const {
  ASSIGN_OR_RETURN(const std::string name, AsText());
  if (const auto id = IdOf(name, getgrnam_r, &group::gr_gid)) return *id;
  return Error("there is no group " + Quote(name) +
               "; give a name that `getent group` knows, or a number");
}

}  // namespace gpumemd
