// The job's secret and the keys that come from it. The secret itself never crosses a network.

#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// 256 random bits, in hexadecimal.
std::string NewToken();

// A hash of `text`, in hexadecimal.
std::string Digest(std::string_view text);

// Compares in a time that does not depend on where the two differ.
bool SecretsEqual(std::string_view a, std::string_view b);

struct Keys {
  static Keys FromSecret(std::string_view secret);

  // Curve25519 pairs, 32 bytes each, for the two ends of an encrypted connection.
  std::string listener_secret;
  std::string listener_public;
  std::string caller_secret;
  std::string caller_public;
  // What opens an unencrypted tensor connection. It reveals nothing about the others.
  std::string password;
};

}  // namespace lockstep
