#include "daemon/quantities.h"

#include <array>
#include <optional>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// A decimal number, kept exact as `digits` / `scale`, and its unit.
struct Term {
  absl::uint128 digits = 0;
  uint64_t scale = 1;
  std::string unit;

  absl::uint128 Times(uint64_t factor) const { return digits * factor / scale; }
};

// In lower case, with the no-break spaces of word processors made plain.
std::string Normalize(std::string_view text) {
  std::string plain =
      absl::StrReplaceAll(absl::AsciiStrToLower(std::string(text)),
                          {{"\u00a0", " "}, {"\u202f", " "}, {"\u2009", " "}});
  absl::StripAsciiWhitespace(&plain);
  return plain;
}

std::optional<Term> ConsumeTerm(absl::string_view& text) {
  constexpr uint64_t kLargest = uint64_t{1} << 63;
  Term term;
  bool any_digit = false;
  bool in_fraction = false;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (absl::ascii_isdigit(text[0])) {
      term.digits = term.digits * 10 + (text[0] - '0');
      if (term.digits > kLargest || term.scale > kLargest / 10) return {};
      if (in_fraction) term.scale *= 10;
      any_digit = true;
    } else if (text[0] == '.' && !in_fraction) {
      in_fraction = true;
    } else if (text[0] != '_' || !any_digit) {
      break;
    }
  }
  if (!any_digit) return {};
  text = absl::StripLeadingAsciiWhitespace(text);
  while (!text.empty() && (absl::ascii_isalpha(text[0]) || text[0] == '%')) {
    term.unit += text[0];
    text.remove_prefix(1);
  }
  text = absl::StripLeadingAsciiWhitespace(text);
  return term;
}

// 0 if `unit` is none.
uint64_t BytesIn(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") {
    return 1;
  }
  const size_t power = std::string_view("kmgtp").find(unit[0]);
  unit.remove_prefix(1);
  const uint64_t base = absl::ConsumePrefix(&unit, "i") ? 1024 : 1000;
  if (power == std::string_view::npos || (!unit.empty() && unit != "b")) {
    return 0;
  }
  uint64_t bytes = base;
  for (size_t i = 0; i < power; ++i) bytes *= base;
  return bytes;
}

// 0 if `unit` is none.
uint64_t NanosecondsIn(const std::string& unit) {
  constexpr uint64_t kSecond = 1'000'000'000;
  constexpr auto kUnits = std::to_array<std::pair<const char*, uint64_t>>({
      {"ms msec millisecond milliseconds", kSecond / 1000},
      {"s sec secs second seconds", kSecond},
      {"m min mins minute minutes", 60 * kSecond},
      {"h hr hrs hour hours", 3600 * kSecond},
      {"d day days", 86400 * kSecond},
      {"w week weeks", 604800 * kSecond},
  });
  for (const auto& [spellings, nanoseconds] : kUnits) {
    for (const absl::string_view spelling : absl::StrSplit(spellings, ' ')) {
      if (spelling == unit) return nanoseconds;
    }
  }
  return 0;
}

absl::Status Refuse(std::string_view text, const std::string& fault) {
  // "1,500" is two numbers, depending on the country.
  const bool comma = text.find(',') != std::string_view::npos;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s %s%s", Quote(text), fault,
                      comma ? ", with a point for decimals and no comma" : ""));
}

}  // namespace

absl::StatusOr<Size> ParseSize(std::string_view text) {
  const std::string plain = Normalize(text);
  absl::string_view rest = plain;
  const std::optional<Term> term = ConsumeTerm(rest);
  if (!term || !rest.empty() ||
      (term->unit != "%" && BytesIn(term->unit) == 0)) {
    return Refuse(text, "is not a size; write one such as 8GiB, 500MB or 50%");
  }
  if (term->unit == "%") {
    const double percent =
        static_cast<double>(term->digits) / static_cast<double>(term->scale);
    if (percent > 100) return Refuse(text, "is too much; the most is 100%");
    return Size{.fraction = percent / 100};
  }
  const uint64_t factor = BytesIn(term->unit);
  if (factor == 1 && term->digits % term->scale != 0) {
    return Refuse(text, "is no whole number of bytes; add a unit such as GiB");
  }
  const absl::uint128 bytes = term->Times(factor);
  if (bytes > uint64_t{1} << 60) {
    return Refuse(text, "is too much; the most is 1024PiB");
  }
  return Size{.bytes = static_cast<uint64_t>(bytes)};
}

std::string FormatSize(const Size& size) {
  if (size.fraction > 0) {
    const std::string padded = absl::StrFormat("%.9f", size.fraction * 100);
    const size_t last = padded.find_last_not_of('0');
    return padded.substr(0, padded[last] == '.' ? last : last + 1) + "%";
  }
  for (const char* unit : {"TiB", "GiB", "GB", "MiB", "MB", "KiB"}) {
    const uint64_t factor = BytesIn(absl::AsciiStrToLower(unit));
    if (size.bytes > 0 && size.bytes % factor == 0) {
      return absl::StrFormat("%d%s", size.bytes / factor, unit);
    }
  }
  return absl::StrFormat("%dB", size.bytes);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string plain = Normalize(text);
  if (plain == "never") return absl::InfiniteDuration();
  absl::string_view rest = plain;
  absl::uint128 nanoseconds = 0;
  do {
    const std::optional<Term> term = ConsumeTerm(rest);
    if (!term || NanosecondsIn(term->unit) == 0) {
      return Refuse(text,
                    "is not a duration; write one such as 30s, 10m or 1h30m");
    }
    nanoseconds += term->Times(NanosecondsIn(term->unit));
    if (nanoseconds > 3650 * NanosecondsIn("d")) {
      return Refuse(text, "is too long; the most is 3650d");
    }
  } while (!rest.empty());
  return absl::Nanoseconds(static_cast<int64_t>(nanoseconds));
}

}  // namespace gpumemd
