#include "daemon/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>
#include <string>

#include "absl/strings/str_replace.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

spdlog::logger& Logger() {
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger(
        "gpumemd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("time=%Y-%m-%dT%H:%M:%S.%eZ level=%l %v",
                      spdlog::pattern_time_type::utc);
    return made;
  }();
  return *logger;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug +
                                                static_cast<int>(level));
}

std::string Field(const std::string& key, std::string_view value) {
  if (value.empty()) return "";
  return " " + key + "=\"" +
         absl::StrReplaceAll(Printable(value),
                             {{"\\", "\\\\"}, {"\"", "\\\""}}) +
         "\"";
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(ToSpdlog(level)); }

void Log(LogLevel level, std::string_view event, std::string_view resource,
         std::string_view message) {
  if (!Logger().should_log(ToSpdlog(level))) return;
  const std::string line = "event=" + std::string(event) +
                           Field("resource", resource) +
                           Field("message", message);
  Logger().log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace gpumemd
