#pragma once

#include <string>

#include "client/key_client.h"

namespace lockstep {

// Writes every key of `client` with its optimizer's state as one safetensors file: NAME,
// NAME:moment1, NAME:moment2 and NAME:updates. It holds one piece at a time.
absl::Status SaveKeys(KeyClient& client, const std::string& path);

// Every worker calls it. The lowest rank reads the file, between two barriers.
absl::Status LoadKeys(KeyClient& client, const std::string& path);

}  // namespace lockstep
