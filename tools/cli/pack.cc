// `lockstep pack`: images into a .rec and its .idx.

#include <gflags/gflags.h>

#include <cmath>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "data/class_list.h"
#include "data/image.h"
#include "data/image_folder.h"
#include "data/line_reader.h"
#include "data/recordio.h"
#include "job/job.h"
#include "tools/cli/commands.h"

DEFINE_string(root, "", "The folder that a .lst's paths start from. Default: the .lst's own.");

namespace lockstep {
namespace {

struct Entry {
  uint64_t id = 0;
  std::vector<float> labels;
  std::string path;
};

absl::StatusOr<std::vector<Entry>> EntriesOfFolder(const std::string& folder,
                                                   std::vector<std::string>& classes) {
  ASSIGN_OR_RETURN(const ImageListing listing, ListImages(folder));
  if (listing.images.empty()) RETURN_IF_ERROR(listing.unread);
  if (!listing.unread.ok())
    std::fprintf(stderr, "warning: %s; such files are left out\n",
                 Printable(listing.unread.message()).c_str());
  classes = listing.classes;
  std::vector<Entry> entries;
  for (const auto& [path, label] : listing.images) {
    if (label < 0)
      return BadInput(folder, "/", path,
                      " has no class; put each class's images in a subfolder of its own");
    entries.push_back(
        {entries.size(), {static_cast<float>(label)}, std::filesystem::path(folder) / path});
  }
  for (size_t label = 0; label < listing.classes.size(); ++label)
    std::printf("%zu\t%s\n", label, Printable(listing.classes[label]).c_str());
  return entries;
}

// "index<TAB>label...<TAB>path"
absl::StatusOr<Entry> ParseListLine(std::string_view line, const std::filesystem::path& root) {
  const std::vector<std::string_view> cells = absl::StrSplit(line, '\t');
  Entry entry = {.path = root / absl::StripAsciiWhitespace(cells.back())};
  bool parsed = cells.size() >= 3 && absl::SimpleAtoi(cells[0], &entry.id);
  for (size_t i = 1; parsed && i + 1 < cells.size(); ++i)
    parsed = absl::SimpleAtof(cells[i], &entry.labels.emplace_back()) &&
             std::isfinite(entry.labels.back());
  if (!parsed)
    return BadInput("expected an index, labels and a path with tabs between them, found ",
                    Quoted(line));
  return entry;
}

absl::StatusOr<std::vector<Entry>> EntriesOfList(const std::string& path) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
  const std::filesystem::path root = FLAGS_root.empty() ? std::filesystem::path(path).parent_path()
                                                        : std::filesystem::path(FLAGS_root);
  std::vector<Entry> entries;
  for (std::string_view line; lines.Next(line);) {
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.starts_with('#')) continue;
    ASSIGN_OR_RETURN(entries.emplace_back(), InContext(lines.Where(), ParseListLine(line, root)));
    if (entries.back().labels.size() != entries[0].labels.size()) {
      return BadInput(lines.Where(), ": expected ", Count(std::ssize(entries[0].labels), "label"),
                      " as on the first line, found ", entries.back().labels.size());
    }
  }
  RETURN_IF_ERROR(lines.status());
  return entries;
}

// The image goes in as it is, once it is known to decode.
absl::StatusOr<std::string> RecordOf(const Entry& entry) {
  ASSIGN_OR_RETURN(const std::string image, ReadFile(entry.path, kMaxImageFileBytes));
  RETURN_IF_ERROR(InContext(entry.path, DecodeImage(image, 1).status()));
  return InContext(entry.path, ImageRecord(entry.id, entry.labels, image));
}

absl::Status WriteClassList(const std::string& path, const std::vector<std::string>& classes,
                            int64_t record_bytes) {
  if (Exists(path) && !IsClassList(path)) {
    if (!classes.empty())
      std::fprintf(stderr,
                   "warning: %s is not Lockstep's and stays, so the classes' names are not kept\n",
                   Printable(path).c_str());
    return absl::OkStatus();
  }
  if (!classes.empty()) return ReplaceFile(path, {{ClassListText(classes, record_bytes)}});
  return std::remove(path.c_str()) == 0 || errno == ENOENT
             ? absl::OkStatus()
             : SystemFailure("cannot remove the outdated " + path);
}

}  // namespace

absl::StatusOr<int> PackCommand(const CommandLine& line) {
  ASSIGN_OR_RETURN(const proto::Job job, JobFromFlags());
  if (line.rest.size() != (job.out().empty() ? 2 : 1))
    return BadInput("usage: lockstep pack FOLDER_OR_LST OUT.rec");
  const std::string& source = line.rest[0];
  std::string path = job.out().empty() ? line.rest[1] : job.out();
  if (!path.ends_with(".rec")) path += ".rec";
  std::vector<std::string> classes;
  ASSIGN_OR_RETURN(const std::vector<Entry> entries,
                   IsFolder(source) ? EntriesOfFolder(source, classes) : EntriesOfList(source));
  if (entries.empty()) return BadInput(source, " has no images");

  ASSIGN_OR_RETURN(NewFile records, NewFile::Make(path));
  ASSIGN_OR_RETURN(NewFile index, NewFile::Make(IndexPathOf(path)));
  DamageLog damage({.path = source, .job = job});
  int64_t count = 0;
  size_t offset = 0;
  for (const Entry& entry : entries) {
    const absl::StatusOr<std::string> record = RecordOf(entry);
    if (!record.ok()) {
      RETURN_IF_ERROR(damage.Report(record.status()));
      continue;
    }
    RETURN_IF_ERROR(records.Append(*record));
    RETURN_IF_ERROR(index.Append(
        absl::StrCat(entry.id, "\t", std::exchange(offset, offset + record->size()), "\n")));
    ++count;
  }
  RETURN_IF_ERROR(records.Commit());
  RETURN_IF_ERROR(index.Commit());
  RETURN_IF_ERROR(WriteClassList(ClassListPathOf(path), classes, static_cast<int64_t>(offset)));
  std::vector<std::string> notes = {
      absl::StrCat("Packed ", Count(count, "image"), " into ", path, " and ", IndexPathOf(path))};
  damage.AddNote(notes);
  for (const std::string& note : notes) std::puts(Printable(note).c_str());
  return 0;
}

}  // namespace lockstep
