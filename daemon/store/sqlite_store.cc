#include <fcntl.h>
#include <sqlite3.h>

#include <array>

#include "absl/strings/str_format.h"
#include "daemon/store/record_store.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "platform/unique_fd.h"

namespace gpumemd {
namespace {

// Entry N takes the format from version N to N + 1. Only ever append.
constexpr std::array kMigrations = {
    "CREATE TABLE records (id INTEGER PRIMARY KEY, body BLOB NOT NULL);",
};

struct Closer {
  void operator()(sqlite3* database) const { sqlite3_close_v2(database); }
  void operator()(sqlite3_stmt* statement) const {
    sqlite3_finalize(statement);
  }
};
using Statement = std::unique_ptr<sqlite3_stmt, Closer>;

class SqliteStore final : public RecordStore {
 public:
  explicit SqliteStore(std::string path) : path_(std::move(path)) {}

  // Returns the format's version.
  absl::StatusOr<size_t> Open(int flags) {
    sqlite3* database = nullptr;
    const int result = sqlite3_open_v2(path_.c_str(), &database,
                                       flags | SQLITE_OPEN_NOFOLLOW, nullptr);
    database_.reset(database);
    if (result != SQLITE_OK) return Error();
    sqlite3_busy_timeout(database, 1000);
    ASSIGN_OR_RETURN(const Statement query, Prepare("PRAGMA user_version"));
    if (sqlite3_step(query.get()) != SQLITE_ROW) return Error();
    auto version = static_cast<size_t>(sqlite3_column_int(query.get(), 0));
    if (version > kMigrations.size()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the ledger %s has format %d, and this gpumemd reads up to %d; run "
          "the newer gpumemd that wrote it",
          Quote(path_), version, kMigrations.size()));
    }
    return version;
  }

  absl::Status Migrate(size_t version) {
    RETURN_IF_ERROR(
        Run("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"));
    for (; version < kMigrations.size(); ++version) {
      RETURN_IF_ERROR(
          Run(absl::StrFormat("BEGIN; %s PRAGMA user_version = %d; COMMIT;",
                              kMigrations[version], version + 1)));
    }
    ASSIGN_OR_RETURN(put_, Prepare("REPLACE INTO records VALUES (?, ?)"));
    ASSIGN_OR_RETURN(erase_, Prepare("DELETE FROM records WHERE id = ?"));
    return absl::OkStatus();
  }

  absl::StatusOr<ledger::Change> Load() override {
    ASSIGN_OR_RETURN(const Statement query,
                     Prepare("SELECT body FROM records ORDER BY id"));
    ledger::Change all;
    int result = 0;
    while ((result = sqlite3_step(query.get())) == SQLITE_ROW) {
      const void* body = sqlite3_column_blob(query.get(), 0);
      if (!all.add_put()->ParseFromArray(
              body, sqlite3_column_bytes(query.get(), 0))) {
        return absl::DataLossError("the ledger " + Quote(path_) +
                                   " holds a damaged record");
      }
    }
    if (result != SQLITE_DONE) return Error();
    return all;
  }

  absl::Status Write(const ledger::Change& change) override {
    absl::Status status = WriteAndCommit(change);
    if (!status.ok()) Run("ROLLBACK").IgnoreError();
    return status;
  }

 private:
  absl::Status WriteAndCommit(const ledger::Change& change) {
    RETURN_IF_ERROR(Run("BEGIN"));
    for (const ledger::Record& record : change.put()) {
      const std::string body = record.SerializeAsString();
      sqlite3_bind_blob64(put_.get(), 2, body.data(), body.size(),
                          SQLITE_STATIC);
      RETURN_IF_ERROR(RunFor(record.id(), put_));
    }
    for (const uint64_t id : change.erase())
      RETURN_IF_ERROR(RunFor(id, erase_));
    return Run("COMMIT");
  }

  absl::Status RunFor(uint64_t id, const Statement& statement) {
    sqlite3_bind_int64(statement.get(), 1, static_cast<sqlite3_int64>(id));
    absl::Status status = sqlite3_step(statement.get()) == SQLITE_DONE
                              ? absl::OkStatus()
                              : Error();
    sqlite3_reset(statement.get());
    return status;
  }

  absl::Status Run(const std::string& sql) {
    return sqlite3_exec(database_.get(), sql.c_str(), nullptr, nullptr,
                        nullptr) == SQLITE_OK
               ? absl::OkStatus()
               : Error();
  }

  absl::StatusOr<Statement> Prepare(const char* sql) {
    sqlite3_stmt* statement = nullptr;
    if (sqlite3_prepare_v2(database_.get(), sql, -1, &statement, nullptr) !=
        SQLITE_OK) {
      return Error();
    }
    return Statement(statement);
  }

  absl::Status Error() const {
    const int code = sqlite3_errcode(database_.get());
    const std::string what =
        absl::StrFormat("cannot use the ledger %s: %s", Quote(path_),
                        sqlite3_errmsg(database_.get()));
    if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB) {
      return absl::DataLossError(what);
    }
    return absl::InternalError(
        what + "; check that its file system is writable and has room");
  }

  const std::string path_;
  std::unique_ptr<sqlite3, Closer> database_;
  Statement put_;
  Statement erase_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RecordStore>> OpenSqliteStore(
    const std::string& path) {
  // It holds the clients' tokens. SQLite gives its other files the same mode.
  UniqueFd(open(path.c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600)).Reset();
  auto store = std::make_unique<SqliteStore>(path);
  ASSIGN_OR_RETURN(const size_t version, store->Open(SQLITE_OPEN_READWRITE));
  RETURN_IF_ERROR(store->Migrate(version));
  return store;
}

absl::Status CheckSqliteStoreVersion(const std::string& path) {
  if (access(path.c_str(), F_OK) != 0) return absl::OkStatus();
  return SqliteStore(path).Open(SQLITE_OPEN_READONLY).status();
}

}  // namespace gpumemd
