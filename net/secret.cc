#include "net/secret.h"

#include <glog/logging.h>
#include <sodium.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

constexpr size_t kKeyBytes = 32;

unsigned char* Unsigned(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

std::string BlankKey() {
  CHECK_GE(sodium_init(), 0);
  std::string key(kKeyBytes, '\0');
  return key;
}

std::string Hash(std::string text) {
  std::string hash = BlankKey();
  crypto_generichash(Unsigned(hash), hash.size(), Unsigned(text), text.size(), nullptr, 0);
  return hash;
}

std::string PublicKey(std::string secret_key) {
  std::string key = BlankKey();
  CHECK_EQ(crypto_scalarmult_base(Unsigned(key), Unsigned(secret_key)), 0);
  return key;
}

}  // namespace

std::string NewToken() {
  std::string bits = BlankKey();
  randombytes_buf(bits.data(), bits.size());
  return absl::BytesToHexString(bits);
}

std::string Digest(std::string_view text) {
  return absl::BytesToHexString(Hash(std::string(text)));
}

bool SecretsEqual(std::string_view a, std::string_view b) {
  return a.size() == b.size() && sodium_memcmp(a.data(), b.data(), a.size()) == 0;
}

// These labels never change: nodes of different versions must get far enough to name their
// versions.
Keys Keys::FromSecret(std::string_view secret) {
  Keys keys;
  keys.listener_secret = Hash(absl::StrCat("lockstep listener:", secret));
  keys.listener_public = PublicKey(keys.listener_secret);
  keys.caller_secret = Hash(absl::StrCat("lockstep caller:", secret));
  keys.caller_public = PublicKey(keys.caller_secret);
  keys.password = Digest(absl::StrCat("lockstep password:", secret));
  return keys;
}

}  // namespace lockstep
