#ifndef GPUMEMD_DAEMON_CONFIG_VALUE_H_
#define GPUMEMD_DAEMON_CONFIG_VALUE_H_

#include <toml++/toml.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "daemon/ledger/policy.h"

namespace gpumemd {

// A value of the configuration file, or the lack of one. Every error names its
// file, line and key. The parsed document must outlive it.
class ConfigValue {
 public:
  ConfigValue(const toml::node* node, std::string key)
      : node_(node), key_(std::move(key)) {}

  bool present() const { return node_ != nullptr; }
  // The member of a table, which may be absent.
  ConfigValue operator[](std::string_view key) const;
  absl::Status Error(std::string_view fault) const;

  // That it is absent, or a table with none but these keys.
  absl::Status CheckKeys(const std::vector<std::string>& known) const;
  // These two are empty if it is absent. A single value is a list of one.
  absl::StatusOr<std::vector<std::string>> Keys() const;
  std::vector<ConfigValue> Items() const;

  // It must be present for the rest.
  absl::StatusOr<std::string> AsText() const;
  absl::StatusOr<bool> AsBool() const;
  absl::StatusOr<uint32_t> AsCount() const;
  absl::StatusOr<Size> AsSize() const;
  absl::StatusOr<absl::Duration> AsDuration() const;
  absl::StatusOr<std::string> AsPath() const;
  // HOST:PORT.
  absl::StatusOr<std::string> AsAddress() const;
  // By name or by number.
  absl::StatusOr<uint32_t> AsUser() const;
  absl::StatusOr<uint32_t> AsGroup() const;

  // Sets `target` to what `read` makes of the value, if there is one.
  template <typename Target, typename Result>
  absl::Status Into(Target& target,
                    absl::StatusOr<Result> (ConfigValue::*read)() const) const {
    if (!present()) return absl::OkStatus();
    absl::StatusOr<Result> result = (this->*read)();
    if (!result.ok()) return result.status();
    target = *std::move(result);
    return absl::OkStatus();
  }

 private:
  // A string or an integer, as text. `wanted` describes it in the error.
  absl::StatusOr<std::string> Scalar(const std::string& wanted) const;

  const toml::node* node_;
  std::string key_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CONFIG_VALUE_H_
