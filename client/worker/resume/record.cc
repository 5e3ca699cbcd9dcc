#include "client/worker/resume/record.h"

#include <zlib.h>

#include <initializer_list>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// Followed, for each optimizer, by a byte that is 1 if it stepped and a Mask
// per parameter; then by the state.
struct Header {
  uint64_t checksum;  // CRC-32 of the whole record, with this field 0.
  uint64_t sequence;
  int64_t unix_nanos;
  uint64_t state_bytes;
};

uint64_t OptimizerBytes(const RunSpec& spec) {
  uint64_t bytes = 0;
  for (const auto& optimizer : spec.optimizers) {
    bytes += 1 + optimizer.parameters.size();
  }
  return bytes;
}

uint64_t Checksum(Header header, std::string_view optimizers,
                  std::string_view state) {
  header.checksum = 0;
  uLong crc = 0;
  for (const std::string_view piece : {BytesOf(header), optimizers, state}) {
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(piece.data()),
                  piece.size());
  }
  return crc;
}

}  // namespace

uint64_t RecordCapacity(const RunSpec& spec) {
  return sizeof(Header) + OptimizerBytes(spec) + Run::kMaxStateBytes;
}

absl::StatusOr<uint64_t> UploadRecord(Backend& backend, const Record& record,
                                      void* destination, Stream stream) {
  std::string optimizers;
  for (const OptimizerRecord& optimizer : record.optimizers) {
    optimizers += optimizer.stepped ? '\1' : '\0';
    optimizers += AsBytes<OptimizerRecord::Mask>(optimizer.masks);
  }
  Header header = {.sequence = record.sequence,
                   .unix_nanos = absl::ToUnixNanos(record.time),
                   .state_bytes = record.state.size()};
  header.checksum = Checksum(header, optimizers, record.state);
  RETURN_IF_ERROR(backend.Upload(
      destination, {BytesOf(header), optimizers, record.state}, stream));
  return sizeof(header) + optimizers.size() + record.state.size();
}

absl::StatusOr<Record> ReadRecord(Backend& backend, const RunSpec& spec,
                                  uint64_t sequence, const Tensor& slot,
                                  Stream stream) {
  const auto damaged = [sequence] {
    return absl::DataLossError(absl::StrCat("the record of step ", sequence - 1,
                                            " has been overwritten"));
  };
  Header header;
  RETURN_IF_ERROR(backend.Read(&header, slot.data(), sizeof(header), stream));
  if (header.sequence != sequence || header.state_bytes > Run::kMaxStateBytes) {
    return damaged();
  }
  const uint64_t optimizer_bytes = OptimizerBytes(spec);
  std::string body(optimizer_bytes + header.state_bytes, '\0');
  RETURN_IF_ERROR(backend.Read(body.data(),
                               static_cast<char*>(slot.data()) + sizeof(header),
                               body.size(), stream));
  Record record = {.sequence = sequence,
                   .time = absl::FromUnixNanos(header.unix_nanos),
                   .state = body.substr(optimizer_bytes)};
  if (header.checksum !=
      Checksum(header, {body.data(), optimizer_bytes}, record.state)) {
    return damaged();
  }
  const char* at = body.data();
  for (const auto& trained : spec.optimizers) {
    OptimizerRecord& optimizer = record.optimizers.emplace_back();
    optimizer.stepped = *at++ != 0;
    for (size_t i = 0; i < trained.parameters.size(); ++i) {
      optimizer.masks.push_back(static_cast<OptimizerRecord::Mask>(*at++));
    }
  }
  return record;
}

}  // namespace gpumemd
