#include "client/worker/checkpoint/reader.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

// Of a file without checksums, a thread reads this much at a time. A GPU
// loses a few microseconds between two copies, and larger blocks were slower.
constexpr uint64_t kReadBytes = 4 * kBlockBytes;

absl::Status NoSafetensors(std::string_view start) {
  std::string text = "it does not begin as a safetensors file does";
  if (start == "version ") {
    text += ", but as a pointer of Git LFS; run `git lfs pull`";
  } else if (start.starts_with("PK\3\4")) {
    text += ", but as one of torch.save; convert it to safetensors";
  }
  return absl::DataLossError(text);
}

absl::Status Lacks(const std::string& name) {
  return absl::FailedPreconditionError(
      "it has no tensor " + Quote(name) +
      "; build the model and the optimizers as they were");
}

absl::Status Corrupt(const Layout& layout, uint64_t begin, uint64_t end) {
  std::string part = "its header";
  int parts = begin < layout.data_begin ? 1 : 0;
  for (const auto& [name, tensor] : layout.tensors) {
    const bool overlaps =
        tensor.position < end && tensor.position + tensor.bytes > begin;
    if (overlaps && parts++ == 0) part = Quote(name);
  }
  return absl::DataLossError(absl::StrCat(
      "it is corrupt: bytes ", begin, " to ", end, ", in ", part,
      parts > 1 ? " and its neighbours" : "", ", fail their checksum"));
}

}  // namespace

absl::StatusOr<Reader> Reader::Open(const std::string& path, Accept accept) {
  Reader reader;
  // A pipe must not block the opening.
  reader.file_.Reset(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!reader.file_.valid() || fstat(reader.file_.get(), &status) != 0) {
    return ErrnoError("open it");
  }
  if (!S_ISREG(status.st_mode)) {
    return absl::InvalidArgumentError(
        "it is not a regular file; give the snapshot's own path");
  }
  RETURN_IF_ERROR(reader.Start(status.st_size, accept));
  return reader;
}

absl::StatusOr<Reader> Reader::Open(Tensor image) {
  Reader reader;
  const uint64_t bytes = image.bytes();
  reader.image_ = std::move(image);
  RETURN_IF_ERROR(reader.Start(bytes, Accept::kSnapshots));
  return reader;
}

absl::Status Reader::Start(uint64_t file_bytes, Accept accept) {
  struct {
    uint64_t length;
    char first;
  } start = {};
  RETURN_IF_ERROR(
      ReadAt(0, {reinterpret_cast<char*>(&start), kLengthBytes + 1}));
  if (start.first != '{' || start.length > kMaxHeaderBytes) {
    return NoSafetensors({reinterpret_cast<char*>(&start), kLengthBytes});
  }
  std::string json(std::min(start.length, file_bytes), '\0');
  RETURN_IF_ERROR(ReadAt(kLengthBytes, json));
  ASSIGN_OR_RETURN(layout_, ParseHeader(json, file_bytes, accept));
  if (!layout_.has_checksums) return absl::OkStatus();
  checksums_.resize(layout_.blocks());
  RETURN_IF_ERROR(ReadAt(
      layout_.data_end,
      {reinterpret_cast<char*>(checksums_.data()), 4 * checksums_.size()}));
  return Fetch({{{0, layout_.data_begin, nullptr}}}, Device::Host(), nullptr);
}

absl::Status Reader::ReadAt(uint64_t position, std::span<char> into) const {
  const auto truncated = [] { return absl::DataLossError("it is truncated"); };
  if (image_) {
    if (position + into.size() > image_->bytes()) return truncated();
    std::copy_n(static_cast<const char*>(image_->data()) + position,
                into.size(), into.data());
    return absl::OkStatus();
  }
  while (!into.empty()) {
    const ssize_t got = pread(file_.get(), into.data(), into.size(),
                              static_cast<off_t>(position));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got == 0 ? truncated() : ErrnoError("read it");
    into = into.subspan(got);
    position += got;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Reader::Identity() const {
  struct stat file = {};
  if (fstat(file_.get(), &file) != 0) return ErrnoError("examine it");
  return absl::StrCat(file.st_dev, " ", file.st_ino, " ", file.st_size, " ",
                      file.st_mtim.tv_sec, ".", file.st_mtim.tv_nsec, " ",
                      file.st_ctim.tv_sec, ".", file.st_ctim.tv_nsec, "\n");
}

uint64_t Reader::BlockBytes() const {
  return layout_.has_checksums ? kBlockBytes : kReadBytes;
}

Lanes Reader::LanesFor(Device device, uint64_t bytes) {
  return {device, std::clamp<uint64_t>(bytes / kReadBytes, 1, MaxThreads()),
          kReadBytes};
}

absl::Status Reader::FetchBlock(uint64_t begin, std::span<const Range> ranges,
                                Device device, Lane& lane) const {
  if (device.is_host() && !layout_.has_checksums) {
    for (const auto& [position, bytes, data] : ranges) {
      if (data != nullptr) RETURN_IF_ERROR(ReadAt(position, {data, bytes}));
    }
    return absl::OkStatus();
  }
  // The device may still be reading the block that was filled last.
  std::swap(lane.block, lane.other_block);
  const std::span block(lane.block,
                        std::min(BlockBytes(), layout_.data_end - begin));
  RETURN_IF_ERROR(ReadAt(begin, block));
  if (layout_.has_checksums &&
      ChecksumShare(layout_, begin, block) != checksums_[begin / kBlockBytes]) {
    return Corrupt(layout_, begin, begin + block.size());
  }
  RETURN_IF_ERROR(lane.copier->Wait());
  for (const auto& [position, bytes, data] : ranges) {
    if (data == nullptr) continue;
    RETURN_IF_ERROR(lane.copier->Copy(data, &block[position - begin], bytes));
  }
  return absl::OkStatus();
}

absl::Status Reader::Fetch(std::span<const Order> orders, Lanes& lanes,
                           const Progress& progress) {
  struct Block {
    const Order* order;
    uint64_t begin;
    std::vector<Range> ranges;
  };
  std::vector<Block> blocks;
  uint64_t total = 0;
  for (const Order& order : orders) {
    const uint64_t size = order.reader->BlockBytes();
    std::map<uint64_t, std::vector<Range>> by_block;
    for (Range rest : order.ranges) {
      total += rest.bytes;
      while (rest.bytes > 0) {
        const uint64_t bytes =
            std::min(rest.bytes, size - rest.position % size);
        by_block[rest.position / size * size].push_back(
            {rest.position, bytes, rest.data});
        rest = {rest.position + bytes, rest.bytes - bytes,
                rest.data != nullptr ? rest.data + bytes : nullptr};
      }
    }
    for (auto& [begin, ranges] : by_block) {
      blocks.push_back({&order, begin, std::move(ranges)});
    }
  }
  return lanes.Run(blocks.size(), total, progress,
                   [&](Lane& lane, uint64_t item) -> absl::StatusOr<uint64_t> {
                     const auto& [order, begin, ranges] = blocks[item];
                     absl::Status status = order->reader->FetchBlock(
                         begin, ranges, lanes.device(), lane);
                     if (!order->context.empty())
                       status = WithContext(status, order->context);
                     RETURN_IF_ERROR(status);
                     uint64_t moved = 0;
                     for (const Range& range : ranges) moved += range.bytes;
                     return moved;
                   });
}

absl::Status Reader::Fetch(std::span<const Range> ranges, Device device,
                           const Progress& progress) const {
  uint64_t bytes = 0;
  for (const Range& range : ranges) bytes += range.bytes;
  Lanes lanes = LanesFor(device, bytes);
  const Order order = {this, ranges};
  return Fetch({&order, 1}, lanes, progress);
}

std::string Reader::Find(const std::string& key) const {
  const auto found = layout_.metadata.find(key);
  return found != layout_.metadata.end() ? found->second : "";
}

absl::Status Reader::Check(std::span<const Piece> pieces) const {
  for (const Piece& piece : pieces) {
    const auto found = layout_.tensors.find(piece.name);
    if (found == layout_.tensors.end()) return Lacks(piece.name);
    const Stored& stored = found->second;
    if (stored.dtype != piece.whole.dtype ||
        stored.shape != piece.whole.shape ||
        piece.offset + piece.bytes > stored.bytes) {
      return absl::FailedPreconditionError(absl::StrCat(
          "it has ", Quote(piece.name), " as ", Describe(stored), ", not ",
          Describe(piece.whole), "; build the model as it was"));
    }
  }
  return absl::OkStatus();
}

absl::Status Reader::Load(std::span<const Piece> pieces, Device device,
                          const Progress& progress) const {
  RETURN_IF_ERROR(Check(pieces));
  std::vector<Range> ranges;
  ASSIGN_OR_RETURN(const auto copier, Copier::Create(device));
  for (const Piece& piece : pieces) {
    Range range = {layout_.tensors.at(piece.name).position + piece.offset,
                   piece.bytes, piece.data};
    if (piece.form == Piece::Form::kPlain) {
      ranges.push_back(range);
      continue;
    }
    std::string unpacked(piece.bytes, '\0');
    range.data = unpacked.data();
    RETURN_IF_ERROR(Fetch({&range, 1}, Device::Host(), nullptr));
    RETURN_IF_ERROR(Pack(unpacked, piece, *copier));
  }
  return Fetch(ranges, device, progress);
}

absl::StatusOr<std::string> Reader::ReadTensor(const std::string& name) const {
  const auto found = layout_.tensors.find(name);
  if (found == layout_.tensors.end()) return Lacks(name);
  std::string bytes(found->second.bytes, '\0');
  RETURN_IF_ERROR(
      Fetch({{{found->second.position, bytes.size(), bytes.data()}}},
            Device::Host(), nullptr));
  return bytes;
}

absl::Status Reader::Verify(int part, int parts,
                            const Progress& progress) const {
  std::vector<Range> ranges;
  for (uint64_t at = part * kBlockBytes; at < layout_.data_end;
       at += parts * kBlockBytes) {
    ranges.push_back(
        {at, std::min(kBlockBytes, layout_.data_end - at), nullptr});
  }
  return Fetch(ranges, Device::Host(), progress);
}

absl::Status Reader::CopyTo(char* image, const Progress& progress) const {
  std::memcpy(image + layout_.data_end, checksums_.data(),
              4 * checksums_.size());
  return Fetch({{{0, layout_.data_end, image}}}, Device::Host(), progress);
}

}  // namespace gpumemd::snapshot
