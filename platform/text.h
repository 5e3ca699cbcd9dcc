#ifndef GPUMEMD_PLATFORM_TEXT_H_
#define GPUMEMD_PLATFORM_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace gpumemd {

// Whether `text` is UTF-8 with no character that controls a terminal, breaks
// a line or reverses the writing direction.
bool IsPlainText(std::string_view text);

// `text` with every byte that is not plain text written as \xNN.
std::string Printable(std::string_view text);

// Printable `text` between quotes, cut short if long, for use in a message.
std::string Quote(std::string_view text);

// Such as "512 B", "2 MiB" or "9.3 GiB".
std::string FormatBytes(uint64_t bytes);

// 128 unpredictable bits in hexadecimal.
std::string RandomToken();

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_TEXT_H_
