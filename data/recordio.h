// MXNet's RecordIO files of images.

#pragma once

#include "data/image_dataset.h"

namespace lockstep {

inline constexpr uint32_t kRecordMagic = 0xced7230a;

// Walks through every frame at start-up, so damage is found then and not an hour in. An .idx is
// checked against that walk, and gives the order.
absl::StatusOr<std::unique_ptr<ImageSource>> OpenRecordIo(const DataRequest& request);

// The bytes of one image record, in as many frames as it needs.
absl::StatusOr<std::string> ImageRecord(uint64_t id, std::span<const float> labels,
                                        std::string_view image);

// "train.idx" for "train.rec".
std::string IndexPathOf(const std::string& path);

}  // namespace lockstep
