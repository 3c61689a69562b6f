#include "data/image_folder.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/text.h"
#include "data/image.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Formats that cannot be decoded are listed too, so that they get an error and are not lost.
bool IsNamedLikeImage(const fs::path& path) {
  static const std::set<std::string> kExtensions = {".jpg",  ".jpeg", ".jpe", ".jfif",
                                                    ".png",  ".bmp",  ".gif", ".tif",
                                                    ".tiff", ".webp", ".ppm", ".pgm"};
  return kExtensions.contains(absl::AsciiStrToLower(path.extension().string()));
}

std::string StartOf(const fs::path& path) {
  const absl::StatusOr<RandomAccessFile> file = RandomAccessFile::Open(path);
  return file.ok() ? file->Read(0, kImageSignatureBytes).value_or("") : "";
}

absl::Status ListInto(const fs::path& root, const fs::path& within, int depth,
                      ImageListing& listing) {
  constexpr int kMaxDepth = 16;
  if (depth > kMaxDepth)
    return BadInput((root / within).string(), " is more than ", kMaxDepth,
                    " folders deep; does a link point back up?");
  std::error_code error;
  std::set<std::string> names;
  for (fs::directory_iterator entry(root / within, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) return BadInput("cannot read ", (root / within).string(), ": ", error.message());
  for (const std::string& name : names) {
    if (name.starts_with('.') || name == "__MACOSX") continue;
    const fs::path path = within / name;
    if (IsFolder(root / path)) {
      if (depth == 0) listing.classes.push_back(name);
      RETURN_IF_ERROR(ListInto(root, path, depth + 1, listing));
    } else if (IsNamedLikeImage(path) || CheckImageSignature(StartOf(root / path)).ok()) {
      listing.images.emplace_back(path,
                                  depth == 0 ? -1 : static_cast<int>(listing.classes.size()) - 1);
    } else {
      ++listing.other_files;
      if (const std::string start = StartOf(root / path); !UnreadImageFormat(start).empty())
        listing.unread.Update(InContext((root / path).string(), CheckImageSignature(start)));
    }
  }
  return absl::OkStatus();
}

class FolderSource : public ImageSource {
 public:
  explicit FolderSource(fs::path folder) : folder_(std::move(folder)) {}

  int64_t size() const override { return std::ssize(paths_); }
  absl::StatusOr<std::string> ReadEncoded(int64_t image) const override {
    return ReadFile(Locate(image), kMaxImageFileBytes);
  }
  std::string Locate(int64_t image) const override { return folder_ / paths_[image]; }
  std::string NameOf(int64_t image) const override { return Locate(image); }

  absl::Status Add(const std::string& within, int label, DamageLog& damage) {
    const std::string path = folder_ / within;
    const absl::Status status = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const RandomAccessFile file, RandomAccessFile::Open(path));
      ASSIGN_OR_RETURN(const std::string bytes,
                       file.Read(0, damage.skips() ? kMaxImageFileBytes : kImageSignatureBytes));
      return InContext(path, damage.CheckImage(bytes));
    }();
    if (!status.ok()) return damage.Report(status);
    paths_.push_back(within);
    labels.push_back(static_cast<float>(label));
    return absl::OkStatus();
  }

 private:
  const fs::path folder_;
  std::vector<std::string> paths_;
};

}  // namespace

absl::StatusOr<ImageListing> ListImages(const std::string& folder) {
  ImageListing listing;
  RETURN_IF_ERROR(ListInto(folder, "", 0, listing));
  return listing;
}

absl::StatusOr<std::unique_ptr<ImageSource>> OpenImageFile(const DataRequest& request) {
  if (request.Wants(kLabelField))
    return BadInput(
        request.path,
        " is one image, which has no class; give a folder with a subfolder for each class");
  auto source = std::make_unique<FolderSource>("");
  DamageLog damage(request);
  RETURN_IF_ERROR(source->Add(request.path, 0, damage));
  return source;
}

absl::StatusOr<std::unique_ptr<ImageSource>> OpenImageFolder(const DataRequest& request) {
  ASSIGN_OR_RETURN(const ImageListing listing, ListImages(request.path));
  if (listing.images.empty()) RETURN_IF_ERROR(listing.unread);
  auto source = std::make_unique<FolderSource>(request.path);
  if (!listing.unread.ok())
    source->notes.push_back(
        absl::StrCat("warning: ", listing.unread.message(), "; such files are left out"));
  source->label_width = request.Wants(kLabelField) ? 1 : 0;
  // A validation folder that lacks a class must not shift the numbers of the others.
  const ClassNumbers numbers(request, listing.classes, source->notes);
  source->classes = numbers.classes();
  DamageLog damage(request);
  for (const auto& [path, own_class] : listing.images) {
    int label = 0;
    if (source->label_width > 0) {
      if (own_class < 0)
        return BadInput(request.path, "/", path,
                        " has no class; put each class's images in a subfolder of its own");
      ASSIGN_OR_RETURN(label, numbers.Of(listing.classes[own_class]));
    }
    RETURN_IF_ERROR(source->Add(path, label, damage));
  }
  damage.AddNote(source->notes);
  if (listing.other_files > 0)
    source->notes.push_back(
        absl::StrCat("Ignored ", Count(listing.other_files, "file"), " in ", request.path,
                     listing.other_files == 1 ? " that is no image" : " that are no images"));
  return source;
}

}  // namespace lockstep
