#include "client/worker/resume/fallback.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/worker/resume/shared_base.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::resume {
namespace {

using snapshot::JobFile;
using snapshot::Reader;

absl::StatusOr<Reader> OpenImage(Client& client, const std::string& job) {
  absl::StatusOr<Pool> pool =
      client.OpenPool(ImagePool(job), Device::Host(), {.read_only = true});
  const absl::StatusOr<Tensor> image =
      pool.ok() ? pool->FindTensor(kImageTensor) : pool.status();
  if (!image.ok()) return absl::NotFoundError("nothing has been restored");
  return Reader::Open(*image);
}

}  // namespace

Fallback::Fallback(Client client, std::string job, const RunOptions& options,
                   const Ranks& ranks)
    : client_(std::move(client)),
      job_(std::move(job)),
      options_(options),
      ranks_(ranks) {
  const auto add = [this](const std::string& name, Source::Facts facts,
                          absl::StatusOr<Reader> reader) {
    if (absl::IsNotFound(reader.status()) && !facts.requested) return;
    files_.push_back(
        {name, facts,
         reader.ok() ? JobFile::From(*std::move(reader)) : reader.status()});
  };
  add(ImagePool(job_), {.kind = Source::Kind::kFallback, .is_image = true},
      OpenImage(client_, job_));
  has_image_ = !files_.empty();
  for (const std::string& path : options.fallbacks) {
    const bool own =
        options.first_fallback_is_own && &path == options.fallbacks.data();
    add(path, {own ? Source::Kind::kOwnFile : Source::Kind::kFallback},
        Reader::Open(path));
  }
  if (options.go_back && !options.go_back->empty()) {
    add(*options.go_back, {.kind = Source::Kind::kFallback, .requested = true},
        Reader::Open(*options.go_back));
  }
}

std::vector<Source> Fallback::Sources() const {
  std::vector<Source> sources;
  for (const auto& [name, facts, file] : files_) {
    if (!file.ok()) continue;
    const bool own = facts.kind == Source::Kind::kOwnFile;
    sources.push_back({facts,
                       (own ? "its snapshot " : "the snapshot ") + Quote(name),
                       file->reader().Find(snapshot::kIdKey), file->origin()});
  }
  return sources;
}

absl::Status Fallback::RequireNone(
    absl::FunctionRef<bool(const File&)> is_bad) const {
  const auto bad = std::ranges::find_if(files_, is_bad);
  return bad == files_.end() ? ranks_.Agree(absl::OkStatus())
                             : Agree(bad->file.status(), bad->name);
}

absl::Status Fallback::CheckOwnFile() const {
  absl::Status status = RequireNone([this](const File& each) {
    return each.facts.kind == Source::Kind::kOwnFile &&
           snapshot::IsForeignFile(each.name, each.file.status(), job_);
  });
  if (status.ok()) return status;
  return absl::FailedPreconditionError(absl::StrCat(
      "it would overwrite a file that it has not written, so give `snapshot` "
      "another path: ",
      status.message()));
}

absl::Status Fallback::RequireReadable(bool only_requested) const {
  return RequireNone([&](const File& each) {
    return !each.file.ok() && each.facts.requested == only_requested;
  });
}

absl::Status Fallback::Agree(const absl::Status& own,
                             const std::string& name) const {
  return ranks_.Agree(
      WithContext(own, "cannot use the snapshot " + Quote(name)));
}

absl::Status Fallback::ReadParts() {
  ASSIGN_OR_RETURN(state_, chosen_->file->ReadState(ranks_.rank()));
  ASSIGN_OR_RETURN(table_, chosen_->file->ReadTable(ranks_.rank()));
  if (!options_.check_snapshot) return absl::OkStatus();
  return options_.check_snapshot(state_, origin().ranks);
}

absl::Status Fallback::Take(const Source& source) {
  const auto same = std::ranges::find_if(files_, [&](const File& each) {
    return each.file.ok() &&
           each.file->reader().Find(snapshot::kIdKey) == source.file_id;
  });
  RETURN_IF_ERROR(ranks_.Agree(
      same != files_.end()
          ? absl::OkStatus()
          : absl::FailedPreconditionError(absl::StrCat(
                source.where,
                " is not as another rank finds it, so the ranks do not "
                "find the same snapshot; give every node the same file, or "
                "run `gpumemctl restore` on each"))));
  chosen_ = &*same;
  return Agree(ReadParts(), chosen_->name);
}

absl::Status Fallback::Check(const state::Table& table, bool every_byte) const {
  const JobFile& file = *chosen_->file;
  const auto pieces = file.Locate(table, {}, ranks_.rank(), ranks_.size());
  RETURN_IF_ERROR(Agree(pieces.status(), source()));
  std::string names;
  for (const snapshot::Piece& piece : *pieces) names += piece.name + "\n";
  ASSIGN_OR_RETURN(const auto lists, ranks_.GatherBytes(names));
  std::set<std::string> located;
  for (const std::string& list : lists) {
    located.merge(std::set<std::string>(absl::StrSplit(list, '\n')));
  }
  absl::Status status = file.CheckAllUsed(located);
  if (status.ok() && every_byte) {
    status = file.reader().Verify(ranks_.rank(), ranks_.size(),
                                  Reporting("checking"));
  }
  return Agree(status, source());
}

absl::Status Fallback::CheckShared(const state::Table& table,
                                   const SharedHomes& shared) const {
  const JobFile& file = *chosen_->file;
  std::vector<char*> data(shared.size());
  std::ranges::transform(shared, data.begin(), checkpoint::DataOf);
  const auto pieces = file.Locate(table, data, ranks_.rank(), ranks_.size());
  return Agree(pieces.ok() ? CompareShared(file.reader(), *pieces, shared,
                                           Reporting("checking"))
                           : pieces.status(),
               source());
}

absl::Status Fallback::Load(const Placement& placement, Device device) const {
  const JobFile& file = *chosen_->file;
  auto pieces = file.Locate(*placement.table, placement.data, ranks_.rank(),
                            ranks_.size());
  std::set<char*> shared;
  for (size_t i = 0; i < placement.data.size(); ++i) {
    if (placement.table->blocks()[i].shared) shared.insert(placement.data[i]);
  }
  if (pieces.ok()) {
    std::erase_if(*pieces, [&](const snapshot::Piece& piece) {
      return shared.contains(piece.data);
    });
  }
  return Agree(pieces.ok()
                   ? file.reader().Load(*pieces, device, Reporting("loading"))
                   : pieces.status(),
               source());
}

snapshot::Progress Fallback::Reporting(const char* action) const {
  return [this, action, start = absl::Now()](uint64_t done, uint64_t total) {
    if (!options_.on_wait || absl::Now() - start < absl::Seconds(1))
      return true;
    const uint64_t tenths = done * 10 / std::max<uint64_t>(total, 1);
    return options_.on_wait(absl::StrCat(action, " ", Quote(source()), ": ",
                                         tenths * 10, "% of ",
                                         FormatBytes(total)));
  };
}

void Fallback::DiscardImage() {
  chosen_ = nullptr;
  files_.clear();
  if (!std::exchange(has_image_, false)) return;
  // Where that fails, another rank of this node is at it.
  absl::StatusOr<Pool> pool = client_.OpenPool(ImagePool(job_), Device::Host());
  if (pool.ok()) pool->Delete().IgnoreError();
}

}  // namespace gpumemd::resume
