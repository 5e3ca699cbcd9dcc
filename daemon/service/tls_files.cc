#include "daemon/service/tls_files.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include <memory>

#include "absl/strings/str_format.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::Status Check(bool usable, const char* key, const std::string& path,
                   const char* wanted) {
  ERR_clear_error();
  if (usable) return absl::OkStatus();
  return WithContext(
      access(path.c_str(), R_OK) != 0
          ? ErrnoError("read " + Quote(path))
          : absl::InvalidArgumentError(absl::StrFormat(
                "%s must hold %s, in PEM form", Quote(path), wanted)),
      std::string("admin.tcp.") + key);
}

}  // namespace

absl::Status CheckTlsFiles(const AdminTcpConfig& tcp) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(
      SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* tls = owner.get();
  if (tls == nullptr) return absl::InternalError("OpenSSL does not start");
  // Or it would ask the terminal.
  SSL_CTX_set_default_passwd_cb(tls, [](char*, int, int, void*) { return 0; });
  RETURN_IF_ERROR(Check(
      SSL_CTX_use_certificate_chain_file(tls, tcp.certificate.c_str()) == 1,
      "certificate", tcp.certificate, "a certificate"));
  RETURN_IF_ERROR(
      Check(SSL_CTX_use_PrivateKey_file(tls, tcp.private_key.c_str(),
                                        SSL_FILETYPE_PEM) == 1 &&
                SSL_CTX_check_private_key(tls) == 1,
            "private_key", tcp.private_key,
            "the certificate's key, without a passphrase"));
  return Check(
      SSL_CTX_load_verify_locations(tls, tcp.client_ca.c_str(), nullptr) == 1,
      "client_ca", tcp.client_ca, "the certificate of an authority");
}

absl::StatusOr<TlsFiles> ReadTlsFiles(const AdminTcpConfig& tcp) {
  TlsFiles files;
  ASSIGN_OR_RETURN(files.certificate, ReadFile(tcp.certificate));
  ASSIGN_OR_RETURN(files.private_key, ReadFile(tcp.private_key));
  ASSIGN_OR_RETURN(files.client_ca, ReadFile(tcp.client_ca));
  if (files.client_ca.empty()) {
    return absl::InvalidArgumentError(Quote(tcp.client_ca) +
                                      " holds no certificate");
  }
  return files;
}

}  // namespace gpumemd
