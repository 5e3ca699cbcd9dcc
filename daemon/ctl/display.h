#ifndef GPUMEMD_DAEMON_CTL_DISPLAY_H_
#define GPUMEMD_DAEMON_CTL_DISPLAY_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "google/protobuf/message.h"

// The pieces that gpumemctl's reports are made of.
namespace gpumemd {

// Aligned columns. A cell may hold anything, and is shown as plain text.
class Table {
 public:
  explicit Table(std::vector<std::string> headings) {
    Add(std::move(headings));
  }

  // As many cells as there are headings.
  void Add(std::vector<std::string> cells);
  std::string Render() const;

 private:
  std::vector<std::vector<std::string>> rows_;
};

// Such as "[#####...............]  25%".
std::string UsageBar(uint64_t used, uint64_t limit);

// Rounded down to one unit, such as "42s", "5m" or "3d".
std::string FormatAge(absl::Duration age);

// What follows the first slash of a device's or a tenant's resource name.
std::string IdOf(const std::string& name);

// In protobuf's JSON, with the fields that are zero, on one line.
std::string ToJson(const google::protobuf::Message& message);

template <typename Messages>
std::string JsonArray(const Messages& messages) {
  std::string json;
  for (const auto& message : messages) {
    json += (json.empty() ? "" : ",") + ToJson(message);
  }
  return "[" + json + "]";
}

// A line with an object whose one member is that array.
template <typename Messages>
std::string JsonList(const std::string& key, const Messages& messages) {
  return "{\"" + key + "\":" + JsonArray(messages) + "}\n";
}

// Writes `message` as a line of JSON if `json`, and otherwise `text`.
void Report(bool json, const google::protobuf::Message& message,
            const std::string& text);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CTL_DISPLAY_H_
