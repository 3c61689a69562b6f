// A folder of images, with one subfolder for each class.

#pragma once

#include "data/image_dataset.h"

namespace lockstep {

struct ImageListing {
  std::vector<std::string> classes;  // Sorted by their bytes, as torchvision and MXNet sort them.
  std::vector<std::pair<std::string, int>> images;  // Path within the folder, and class, or -1.
  int64_t other_files = 0;
  absl::Status unread;  // Names the first of those that is an image of another format.
};

// Lists the files that are named like images, at any depth, in sorted order. It leaves out hidden
// ones. Images that lie in `folder` itself have no class.
absl::StatusOr<ImageListing> ListImages(const std::string& folder);

absl::StatusOr<std::unique_ptr<ImageSource>> OpenImageFolder(const DataRequest& request);
// One image, without a label.
absl::StatusOr<std::unique_ptr<ImageSource>> OpenImageFile(const DataRequest& request);

}  // namespace lockstep
