// SavePool and RestorePool.

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/numbers.h"
#include "client/worker/snapshot/draft.h"
#include "client/worker/snapshot/frozen.h"
#include "client/worker/snapshot/job_format.h"
#include "client/worker/snapshot/job_view.h"
#include "client/worker/snapshot/plan.h"
#include "client/worker/snapshot/reader.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

using Json = nlohmann::json;

// In the metadata of a plain pool: its tensors in order, each as name, dtype,
// shape and strides; and "host" or "gpu".
constexpr char kTensorsKey[] = "gpumemd.tensors";
constexpr char kDeviceKey[] = "gpumemd.device";

struct Source {
  std::vector<Piece> pieces;
  Device device;
};

absl::StatusOr<Info> WriteFile(Draft& draft, Layout layout,
                               std::span<const Source> sources,
                               const Progress& progress) {
  ASSIGN_OR_RETURN(const std::string header, Arrange(layout));
  RETURN_IF_ERROR(draft.Reserve(layout, 1, nullptr));
  const uint64_t total = layout.file_bytes();
  uint64_t before = 0;
  for (const Source& source : sources) {
    uint64_t now = before;
    Lanes lanes = Draft::LanesFor(source.device);
    RETURN_IF_ERROR(
        draft.Write(layout, source.pieces, lanes, [&](uint64_t done, uint64_t) {
          now = before + done;
          return !progress || progress(now, total);
        }));
    before = now;
  }
  RETURN_IF_ERROR(draft.Finish(layout, header, 1, absl::OkStatus(), nullptr));
  return Info{.done = true, .written_bytes = total, .total_bytes = total};
}

absl::StatusOr<Info> SavePlain(Pool& pool, Draft& draft,
                               const Progress& progress) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool.ListTensors());
  Source source = {.device = pool.device()};
  Layout layout;
  Json specs = Json::array();
  for (const Tensor& tensor : tensors) {
    const TensorSpec& spec = tensor.spec();
    const Piece& piece =
        source.pieces.emplace_back(Piece::Of(spec, tensor.data()));
    if (!layout.tensors.emplace(piece.name, piece.whole).second) {
      return absl::FailedPreconditionError("two tensors would be stored as " +
                                           Quote(piece.name) + "; rename one");
    }
    specs.push_back(
        {spec.name, DTypeName(spec.dtype), spec.shape, spec.strides});
  }
  layout.metadata = {{kIdKey, draft.id()},
                     {kTensorsKey, specs.dump()},
                     {kDeviceKey, pool.device().is_host() ? "host" : "gpu"}};
  return WriteFile(draft, std::move(layout), {&source, 1}, progress);
}

// A copy of one step of every rank.
class JobCopy {
 public:
  JobCopy(JobView& job, Staging staging) : job_(job), staging_(staging) {}

  // Does what is slow before the trainer is made to wait.
  absl::Status Prepare() {
    for (const JobView::Rank& rank : job_.ranks()) {
      ASSIGN_OR_RETURN(Frozen frozen, Frozen::Create(rank.pool.device()));
      frozen_.push_back(std::move(frozen));
    }
    return Plan().status();
  }

  absl::Status Take(uint64_t sequence) {
    records_.clear();
    for (const JobView::Rank& rank : job_.ranks()) {
      ASSIGN_OR_RETURN(records_.emplace_back(),
                       ReadRecord(*rank.backend, rank.manifest.spec, sequence,
                                  rank.layout.records[sequence % 2], nullptr));
    }
    ASSIGN_OR_RETURN(auto pieces, Plan());
    for (size_t i = 0; i < frozen_.size(); ++i) {
      RETURN_IF_ERROR(frozen_[i].Take(std::move(pieces[i])));
    }
    for (Frozen& frozen : frozen_) RETURN_IF_ERROR(frozen.copier().Wait());
    return absl::OkStatus();
  }

  absl::StatusOr<Info> Write(Draft& draft, uint64_t step,
                             const Progress& progress) {
    const JobView::Rank& first = job_.ranks()[0];
    const Origin origin = {first.pool.name(), step, records_[0].time};
    Layout layout = {JobMetadata(first.manifest, origin, draft.id()), catalog_};
    job_.Close();
    std::vector<Source> sources = {{.device = Device::Host()}};
    bool on_gpu = true;
    for (int rank = 0; rank < std::ssize(frozen_); ++rank) {
      const Piece state = StatePiece(rank, records_[rank].state);
      layout.tensors[state.name] = state.whole;
      sources[0].pieces.push_back(state);
      const std::span<const Piece> pieces = frozen_[rank].pieces();
      sources.push_back(
          {{pieces.begin(), pieces.end()}, frozen_[rank].place()});
      on_gpu = on_gpu && !frozen_[rank].place().is_host();
    }
    ASSIGN_OR_RETURN(Info info,
                     WriteFile(draft, std::move(layout), sources, progress));
    info.step = step;
    info.staged_on_gpu = on_gpu;
    info.repaired = job_.repaired();
    return info;
  }

 private:
  // Masks stay out of the sharing, so that it is the same whichever are in
  // force, and the room that was made is enough unless the ranks differ.
  absl::StatusOr<std::vector<std::vector<Piece>>> Plan() {
    std::vector<std::vector<Piece>> pieces;
    std::vector<std::vector<Piece>> masks;
    for (size_t i = 0; i < frozen_.size(); ++i) {
      const JobView::Rank& rank = job_.ranks()[i];
      pieces.emplace_back();
      masks.emplace_back();
      std::vector<Piece> own =
          PiecesOf(rank.manifest, rank.layout,
                   records_.empty() ? nullptr : &records_[i]);
      if (records_.size() > 1) {
        RETURN_IF_ERROR(TakeDigests(own, frozen_[i].copier()));
      }
      for (Piece& piece : own) {
        (piece.form == Piece::Form::kBits ? masks : pieces)[i].push_back(
            std::move(piece));
      }
    }
    std::vector<uint64_t> mask_bytes;
    mask_bytes.reserve(masks.size());
    for (const auto& own : masks) mask_bytes.push_back(FrozenBytes(own));
    SeparateDiffering(pieces);
    SeparateDiffering(masks);
    ASSIGN_OR_RETURN(catalog_, ShareOut(pieces));
    ASSIGN_OR_RETURN(Catalog of_masks, ShareOut(masks));
    catalog_.merge(of_masks);
    for (size_t i = 0; i < frozen_.size(); ++i) {
      const uint64_t bytes = FrozenBytes(pieces[i]) + mask_bytes[i];
      if (bytes > frozen_[i].capacity()) {
        RETURN_IF_ERROR(frozen_[i].Reserve(bytes, staging_));
      }
      pieces[i].insert(pieces[i].end(), masks[i].begin(), masks[i].end());
    }
    return pieces;
  }

  JobView& job_;
  Staging staging_;
  std::vector<Frozen> frozen_;
  std::vector<Record> records_;
  Catalog catalog_;
};

absl::StatusOr<Info> Save(Client& client, std::string_view name,
                          const std::string& path, const ReadOptions& options,
                          Staging staging) {
  ASSIGN_OR_RETURN(Pool pool, OpenToRead(client, name, options.owner));
  ASSIGN_OR_RETURN(Draft draft, Draft::Create(path));
  if (!pool.FindTensor(kControlTensor).ok()) {
    return SavePlain(pool, draft, options.progress);
  }
  ASSIGN_OR_RETURN(JobView job,
                   JobView::Open(client, std::move(pool), options));
  JobCopy copy(job, staging);
  RETURN_IF_ERROR(copy.Prepare());
  ASSIGN_OR_RETURN(const uint64_t step, job.AtWholeStep([&](uint64_t sequence) {
    return copy.Take(sequence);
  }));
  return copy.Write(draft, step, options.progress);
}

absl::StatusOr<std::vector<TensorSpec>> SpecsIn(const Reader& reader) {
  std::vector<TensorSpec> specs;
  try {
    for (const Json& entry : Json::parse(reader.Find(kTensorsKey))) {
      ASSIGN_OR_RETURN(const DType dtype,
                       ParseDType(entry.at(1).get<std::string>()));
      specs.push_back({entry.at(0), dtype, entry.at(2), entry.at(3)});
    }
  } catch (const Json::exception&) {
    return absl::DataLossError("its list of tensors is damaged");
  }
  return specs;
}

absl::Status Fill(Pool& pool, const Reader& reader, bool of_job,
                  const Progress& progress) {
  if (of_job) {
    const auto bytes = static_cast<int64_t>(reader.layout().file_bytes());
    ASSIGN_OR_RETURN(
        const Tensor image,
        pool.GetOrCreateTensor({kImageTensor, DType::kUInt8, {bytes}}));
    return reader.CopyTo(static_cast<char*>(image.data()), progress);
  }
  ASSIGN_OR_RETURN(const auto specs, SpecsIn(reader));
  ASSIGN_OR_RETURN(const auto tensors, pool.GetOrCreateTensors(specs));
  std::vector<Piece> pieces;
  pieces.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    pieces.push_back(Piece::Of(tensor.spec(), tensor.data()));
  }
  return reader.Load(pieces, pool.device(), progress);
}

// Whether an empty pool of that name exists, and on which device.
absl::StatusOr<std::optional<Device>> CheckVacant(Client& client,
                                                  std::string_view name) {
  absl::StatusOr<Pool> pool = OpenToRead(client, name);
  if (absl::IsNotFound(pool.status())) return std::nullopt;
  RETURN_IF_ERROR(pool.status());
  ASSIGN_OR_RETURN(const auto tensors, pool->ListTensors());
  if (tensors.empty()) return pool->device();
  return absl::AlreadyExistsError(
      "pool " + Quote(name) + " has tensors; delete it, or use another name");
}

absl::StatusOr<Info> Restore(Client& client, std::string name,
                             const std::string& path,
                             std::optional<Device> device,
                             const Progress& progress) {
  ASSIGN_OR_RETURN(const Reader reader, Reader::Open(path));
  const uint64_t bytes = reader.layout().file_bytes();
  Info info = {.done = true, .written_bytes = bytes, .total_bytes = bytes};
  if (uint64_t step = 0; absl::SimpleAtoi(reader.Find(kStepKey), &step)) {
    if (device && !device->is_host()) {
      return absl::InvalidArgumentError(
          "a job chooses its devices when it resumes; give none");
    }
    // A job's own pools may stay: they win if they give a whole step.
    absl::StatusOr<Pool> first = OpenToRead(client, name);
    if (!first.ok() || !first->FindTensor(kControlTensor).ok()) {
      RETURN_IF_ERROR(CheckVacant(client, name).status());
    }
    info.step = step;
    name = ImagePool(name);
    device = Device::Host();
  }
  ASSIGN_OR_RETURN(const std::optional<Device> made, CheckVacant(client, name));
  const bool to_gpu =
      reader.Find(kDeviceKey) == "gpu" && Device::GpuCount() > 0;
  info.device =
      device.value_or(made.value_or(to_gpu ? Device::Gpu(0) : Device::Host()));
  ASSIGN_OR_RETURN(
      Pool pool,
      client.OpenPool(name, *info.device, {.durable = true, .staged = true}));
  // Again, now that nobody else can fill it.
  RETURN_IF_ERROR(CheckVacant(client, name).status());
  absl::Status status = Fill(pool, reader, info.step.has_value(), progress);
  if (status.ok()) status = pool.Publish();
  if (!status.ok() && !made) pool.Delete().IgnoreError();
  RETURN_IF_ERROR(status);
  return info;
}

}  // namespace

absl::StatusOr<Info> SavePool(Client& client, std::string_view name,
                              const std::string& path,
                              const ReadOptions& options, Staging staging) {
  absl::StatusOr<Info> info = Save(client, name, path, options, staging);
  RETURN_IF_ERROR(WithContext(
      info.status(),
      "cannot write a snapshot of " + Quote(name) + " to " + Quote(path)));
  return info;
}

absl::StatusOr<Info> RestorePool(Client& client, std::string_view name,
                                 const std::string& path,
                                 std::optional<Device> device,
                                 const Progress& progress) {
  absl::StatusOr<Info> info =
      Restore(client, std::string(name), path, device, progress);
  RETURN_IF_ERROR(WithContext(info.status(), "cannot restore " + Quote(path)));
  return info;
}

}  // namespace gpumemd::snapshot
