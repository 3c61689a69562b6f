#include "protocol/half_pull.h"

#include <cstring>

#include "base/bfloat16.h"

namespace lockstep {
namespace {

int64_t HalvesOf(const Layout& layout, const Layout::Part& part) {
  return part.size * (IsRoundedInBfloat16(layout.tensors()[part.tensor]) ? 1 : 2);
}

}  // namespace

Bytes HalfPullOf(const Layout& layout, int chunk, std::span<const float> values) {
  const std::vector<Layout::Part> parts = layout.PartsOf(chunk);
  int64_t count = 0;
  for (const Layout::Part& part : parts) count += HalvesOf(layout, part);
  std::vector<Bfloat16> halves(count);
  Bfloat16* to = halves.data();
  for (const Layout::Part& part : parts) {
    const std::span<const float> from = values.subspan(part.in_chunk, part.size);
    if (HalvesOf(layout, part) == part.size) {
      for (int64_t i = 0; i < part.size; ++i) to[i] = Bfloat16::Of(from[i]);
    } else {
      std::memcpy(static_cast<void*>(to), from.data(), from.size_bytes());
    }
    to += HalvesOf(layout, part);
  }
  return Bytes::Own(std::move(halves));
}

Bytes ChunkOfHalfPull(const Layout& layout, int chunk, const Bytes& payload) {
  std::vector<float> values(layout.ChunkRange(chunk).size());
  std::string_view rest = payload.view();
  for (const Layout::Part& part : layout.PartsOf(chunk)) {
    const size_t bytes = HalvesOf(layout, part) * sizeof(Bfloat16);
    if (rest.size() < bytes) return {};
    float* to = &values[part.in_chunk];
    if (HalvesOf(layout, part) == part.size) {
      for (int64_t i = 0; i < part.size; ++i) {
        Bfloat16 half{};
        std::memcpy(&half, rest.data() + i * sizeof half, sizeof half);
        to[i] = half;
      }
    } else {
      std::memcpy(to, rest.data(), bytes);
    }
    rest.remove_prefix(bytes);
  }
  return rest.empty() ? Bytes::Own(std::move(values)) : Bytes();
}

}  // namespace lockstep
