// Feeds what reads a peer's bytes: names, layouts, page tokens and tables.
#include <cstdint>
#include <cstdlib>
#include <string>

#include "daemon/ledger/contents.h"
#include "daemon/ledger/names.h"
#include "daemon/node/paging.h"
#include "platform/errors.h"
#include "platform/text.h"
#include "proto/tensor_table.h"
#include "proto/validation.h"

namespace gpumemd {
namespace {

constexpr uint64_t kSegmentBytes = 1 << 21;

void Require(bool condition) {
  if (!condition) std::abort();
}

void FuzzText(const std::string& text) {
  Require(IsPlainText(Printable(text)) && IsPlainText(Quote(text)));
  Require(IsPlainText(text) == (Printable(text) == text));
  Require(IsPlainText(MessageOf(ParseTenantName(text).status())));
  Require(PoolId(PoolName("tenant", text)) == text);
  if (absl::StatusOr<Page> page = Page::Parse(1, text); page.ok()) {
    page->Admit(Page::KeyOf(page->start_number() + 1));
    page->Admit(text);
    Require(Page::Parse(1, page->next_token()).ok());
  }
}

// Whatever is accepted lies within its segment, and survives the wire.
void FuzzTensors(const v1::CreateTensorsRequest& request) {
  Ledger ledger(10);
  Change setup;
  Put(setup, ledger, 1).mutable_process();
  Put(setup, ledger, 2).mutable_pool();
  ledger::Lease& lease = *Put(setup, ledger, 3).mutable_lease();
  lease.set_process(1);
  lease.set_pool(2);
  ledger::Segment& segment = *Put(setup, ledger, 4).mutable_segment();
  segment.set_pool(2);
  segment.set_bytes(kSegmentBytes);
  ledger.Apply(setup);

  const Hold hold = *FindHold(ledger, 1, 3);
  const absl::StatusOr<Change> change =
      PlanCreateTensors(ledger, hold, request);
  Require(IsPlainText(MessageOf(change.status())));
  if (!change.ok()) return;
  ledger.Apply(*change);
  int rows = 0;
  const auto check = [&](const TensorRow& row) {
    const uint64_t bytes =
        *TensorBytes(row.name, row.dtype, row.shape, row.strides);
    Require(bytes == 0 || (row.segment == 4 && row.offset < kSegmentBytes &&
                           row.offset + bytes <= kSegmentBytes));
    Require(row.name == request.tensors(rows++).name());
  };
  Require(ForEachRow(ContentsOf(ledger, hold, 0).tensors(), check).ok());
  Require(rows == request.tensors_size());
}

}  // namespace
}  // namespace gpumemd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  gpumemd::FuzzText(bytes);
  if (gpumemd::v1::CreateTensorsRequest request;
      request.ParseFromString(bytes)) {
    gpumemd::FuzzTensors(request);
  }
  if (gpumemd::v1::TensorTable table; table.ParseFromString(bytes)) {
    gpumemd::ForEachRow(table, [](const gpumemd::TensorRow& row) {
      gpumemd::TensorBytes(row.name, row.dtype, row.shape, row.strides)
          .IgnoreError();
    }).IgnoreError();
  }
  return 0;
}
