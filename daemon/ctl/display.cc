#include "daemon/ctl/display.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cwchar>

#include "absl/strings/str_format.h"
#include "google/protobuf/util/json_util.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// In a terminal's columns. main sets a UTF-8 locale.
size_t WidthOf(const std::string& text) {
  std::wstring wide(text.size() + 1, L'\0');
  const size_t count = std::mbstowcs(wide.data(), text.c_str(), wide.size());
  const int width = count > text.size() ? -1 : wcswidth(wide.data(), count);
  return width < 0 ? text.size() : width;
}

}  // namespace

void Table::Add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = cell.empty() ? "-" : Printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::Render() const {
  std::vector<size_t> widths(rows_.front().size());
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], WidthOf(row[i]));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i + 1 < widths.size(); ++i) {
      text += row[i];
      text.append(widths[i] - WidthOf(row[i]) + 2, ' ');
    }
    text += row.back() + "\n";
  }
  return text;
}

std::string UsageBar(uint64_t used, uint64_t limit) {
  constexpr int kCells = 20;
  // A quota can be lowered below what is in use.
  const double share =
      used == 0    ? 0
      : limit == 0 ? 1
                   : static_cast<double>(used) / static_cast<double>(limit);
  const auto filled =
      static_cast<size_t>(std::ceil(std::min(share, 1.0) * kCells));
  return absl::StrFormat("[%s%s] %3.0f%%", std::string(filled, '#'),
                         std::string(kCells - filled, '.'), share * 100);
}

std::string FormatAge(absl::Duration age) {
  const int64_t seconds = std::max<int64_t>(absl::ToInt64Seconds(age), 0);
  if (seconds < 120) return absl::StrFormat("%ds", seconds);
  if (seconds < 7200) return absl::StrFormat("%dm", seconds / 60);
  if (seconds < 172800) return absl::StrFormat("%dh", seconds / 3600);
  return absl::StrFormat("%dd", seconds / 86400);
}

std::string IdOf(const std::string& name) {
  return name.substr(name.find('/') + 1);
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  std::string json;
  const bool ok =
      google::protobuf::util::MessageToJsonString(message, &json, options).ok();
  return ok ? json : "null";
}

void Report(bool json, const google::protobuf::Message& message,
            const std::string& text) {
  absl::PrintF("%s", json ? ToJson(message) + "\n" : text);
  std::fflush(stdout);
}

}  // namespace gpumemd
