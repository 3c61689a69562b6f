#include "tools/launcher/mirror.h"

#include <cstdio>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "job/run_folder.h"
#include "net/secret.h"
#include "tools/launcher/process.h"
#include "tools/launcher/ssh.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The launcher reaps whichever child ends, so these scripts tell of their success in words.
constexpr std::string_view kDone = "lockstep-mirror-done";
constexpr std::string_view kFailed = "lockstep-mirror-failed";

// Writes the working folder as an archive. The id comes last, to show that the archive is whole.
// tar's status 1 is for a file whose links have changed meanwhile.
constexpr std::string_view kPack =
    R"({ find . -type f ! -path './.incoming*' ! -path ./.run-id -print0; printf './.run-id\0'; } | )"
    R"(tar -cf - --null -T - || [ $? = 1 ])";

// Merges such an archive into the working folder. Checkpoints appear last, and whole. A copy that
// was cut short may still be running, so each has a staging folder of its own.
constexpr std::string_view kUnpack = R"sh(
  staging=$PWD/.incoming-$$
  rm -rf .incoming-* && mkdir -p "$staging/checkpoints" checkpoints && cd "$staging" || exit
  trap 'rm -rf "$staging"' EXIT
  tar -xof - && [ -e .run-id ] && sync -f . && mv -f .run-id .. || exit
  find . -path ./checkpoints -prune -o -type f -exec sh -c \
    'for file; do mkdir -p "../${file%/*}" && mv -fT "$file" "../$file" || exit; done' sh {} + || exit
  for step in checkpoints/step-*; do
    [ ! -d "$step" ] || { rm -rf "../$step" && mv "$step" "../$step"; } || exit
  done
  sync -f . || exit
)sh";

// For a run whose own metrics.jsonl has been deleted, and has begun again.
constexpr std::string_view kKeepMetrics = R"sh(
  [ ! -e metrics.jsonl ] || { cat metrics.jsonl >>metrics.earlier.jsonl && rm metrics.jsonl; } || exit
)sh";

// Defines `steps`, which lists the checkpoints of the run's folder $1, the newest first.
constexpr std::string_view kSteps =
    R"(steps() { ls "$1/checkpoints" 2>/dev/null | grep -Ex 'step-[0-9]{9}' | sort -r; }; )";

std::string IdPath(const std::string& folder) { return folder + "/.run-id"; }

// The prefix keeps a name from looking like an option, and `cd` from searching.
std::string PathWord(const std::string& path) {
  return ShellQuoted(path.starts_with('/') ? path : "./" + path);
}

absl::StatusOr<std::string> RunScript(const std::string& script, absl::Duration timeout,
                                      const std::atomic<bool>& cancelled) {
  const absl::StatusOr<CommandResult> result =
      RunCommand({.words = {"sh", "-c", script}}, timeout, cancelled);
  if (absl::IsUnavailable(result.status()))
    return Failure("it did not finish within ", DurationText(timeout));
  RETURN_IF_ERROR(result.status());
  const std::string& output = result->output;
  if (absl::StrContains(output, kDone) && !absl::StrContains(output, kFailed)) return output;
  const std::string words = LastWords(absl::StrReplaceAll(output, {{kDone, ""}, {kFailed, ""}}));
  return Failure(words.empty() ? "the copy was cut short" : words);
}

std::string Piped(std::string_view from, std::string_view to) {
  return absl::StrCat("{ (", from, ") || echo ", kFailed, " >&2; } | (", to, ")");
}

// What --resume needs, and what the script has saved.
absl::StatusOr<std::vector<fs::path>> FilesToMirror(const std::string& run_folder,
                                                    const fs::path& checkpoint) {
  std::vector<fs::path> files;
  for (const std::string& name : FileSystem::Real().List(run_folder / checkpoint))
    files.push_back(checkpoint / name);
  const std::set<std::string> left_out = {"checkpoints", "logs", "status.json", "trace.json"};
  std::error_code error;
  for (fs::recursive_directory_iterator entry(run_folder,
                                              fs::directory_options::skip_permission_denied, error);
       !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::error_code gone;
    if (entry.depth() == 0 &&
        (name.starts_with('.') || name.ends_with(".part") || left_out.contains(name))) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(gone) && !entry->is_symlink(gone)) {
      files.push_back(entry->path().lexically_relative(run_folder));
    }
  }
  if (error) return Failure("cannot list ", run_folder, ": ", error.message());
  return files;
}

}  // namespace

absl::StatusOr<Mirror> Mirror::Of(const std::string& place, std::vector<std::string> ssh_options) {
  Mirror mirror;
  mirror.name_ = mirror.folder_ = place;
  mirror.ssh_options_ = std::move(ssh_options);
  if (const size_t colon = place.rfind(':', place.find('/')); colon != std::string::npos) {
    const absl::StatusOr<std::vector<Host>> hosts = ParseHosts(place.substr(0, colon));
    if (!hosts.ok()) return BadInput("--mirror must be DIR or HOST:DIR, not ", Quoted(place));
    mirror.host_ = hosts->front();
    mirror.folder_ = absl::StripPrefix(std::string_view(place).substr(colon + 1), "~/");
  }
  if (mirror.folder_.empty() || mirror.folder_ == "~")
    return BadInput("--mirror=", place, " names no folder");
  if (mirror.folder_.starts_with("~/"))
    return BadInput("the shell has not expanded the ~ in --mirror=", place, "; write $HOME");
  return mirror;
}

absl::Status Mirror::CheckIsOutside(const std::string& run_folder) const {
  std::error_code error;
  const fs::path way =
      fs::relative(fs::absolute(folder_, error), fs::absolute(run_folder, error), error);
  if (host_ || way.empty() || *way.begin() == "..") return absl::OkStatus();
  return BadInput("--mirror=", name_, " lies within the run's folder, and would be lost with it");
}

bool Mirror::WasKeptFor(const std::string& run_folder) { return Exists(IdPath(run_folder)); }

void Mirror::BeginNewRun(const std::string& run_folder) {
  FileSystem::Real().Remove(IdPath(run_folder));
}

std::string Mirror::ShellLine(const std::string& script) const {
  return host_ ? ShellCommand(SshCommand(ssh_options_, *host_, script)) : script;
}

absl::StatusOr<bool> Mirror::Restore(const std::string& run_folder) const {
  const std::atomic<bool> never = false;
  const std::string enter = "cd " + PathWord(folder_);
  // A line of metrics has its epoch's speed, so only a continuation of this folder shares it.
  const std::string metrics = ReadFile(MetricsPath(run_folder), 1 << 30).value_or("");
  const std::vector<std::string_view> lines = absl::StrSplit(metrics, '\n', absl::SkipEmpty());
  const std::string follows =
      lines.empty() ? "true" : "grep -qsxF -e " + ShellQuoted(lines.back()) + " metrics.jsonl";
  ASSIGN_OR_RETURN(const std::string listing,
                   RunScript(ShellLine(absl::StrCat(
                                 kSteps, "if [ -e ", PathWord(IdPath(folder_)), " ]; then ", enter,
                                 R"sh( && echo "id=$(cat .run-id)" && steps . || exit; )sh",
                                 follows, " || echo parted; fi; echo ", kDone)),
                             absl::Minutes(1), never));
  std::string latest;
  for (const std::string_view line : absl::StrSplit(listing, '\n')) {
    if (line.starts_with(kCheckpointPrefix)) latest = std::max(latest, std::string(line));
  }
  if (latest.empty()) return false;
  const bool has_own = HoldsCheckpoint(run_folder);
  const std::string id = ReadFile(IdPath(run_folder), 1024).value_or("none");
  if (has_own && !absl::StrContains(listing, "id=" + id + "\n")) return false;
  // Without a checkpoint, a folder that holds results is not this run's to overwrite.
  ASSIGN_OR_RETURN(
      const RunFolderClaim claim,
      RunFolderClaim::Make(run_folder, /*resume=*/has_own || Exists(IdPath(run_folder))));
  if (has_own) {
    const FoundCheckpoint own = OpenLatestCheckpoint(run_folder);
    for (const std::string& warning : own.warnings)
      std::fprintf(stderr, "[launcher] warning: %s\n", Printable(warning).c_str());
    if (own.checkpoint.ok() &&
        latest <= fs::path(CheckpointPath(run_folder, own.checkpoint->manifest.step()))
                      .filename()
                      .string())
      return false;
    if (own.checkpoint.ok() && absl::StrContains(listing, "\nparted\n"))
      return Failure("its later checkpoint does not go on from this folder's last epoch");
  }
  // Over ssh, whatever a login prints comes before the archive.
  const std::string pack = absl::StrCat(enter, " && echo && echo ", kDone, " && { ", kPack, "; }");
  const std::string unpack =
      absl::StrCat("while read -r line && [ \"$line\" != ", kDone, " ]; do :; done; cd ",
                   PathWord(run_folder), " || exit", kUnpack, "echo ", kDone);
  RETURN_IF_ERROR(RunScript(Piped(ShellLine(pack), unpack), absl::Hours(12), never).status());
  return true;
}

bool Mirror::IsBehind(const std::string& run_folder) const {
  const std::vector<std::string> checkpoints = ListCheckpoints(run_folder);
  return !checkpoints.empty() &&
         !sent_.contains((fs::path(checkpoints[0]) / kManifestName).lexically_relative(run_folder));
}

absl::StatusOr<int64_t> Mirror::TakeSnapshot(const std::string& run_folder,
                                             const std::string& snapshot, Versions& taken) const {
  const std::vector<std::string> checkpoints = ListCheckpoints(run_folder);
  if (checkpoints.empty()) return Failure("the job has no checkpoint");
  const fs::path checkpoint = fs::path(checkpoints[0]).lexically_relative(run_folder);
  FileSystem& files = FileSystem::Real();
  std::error_code error;
  const auto is_sent = [&](const fs::path& file) {
    return sent_.contains(file) && sent_.at(file) == fs::last_write_time(run_folder / file, error);
  };
  int64_t bytes = 0;
  ASSIGN_OR_RETURN(const std::vector<fs::path> wanted, FilesToMirror(run_folder, checkpoint));
  for (const fs::path& file : wanted) {
    taken[file] = fs::last_write_time(run_folder / file, error);
    if (is_sent(file.parent_path() == checkpoint ? checkpoint / kManifestName : file)) continue;
    RETURN_IF_ERROR(MakeFolders((snapshot / file).parent_path()));
    const bool grows = file == "metrics.jsonl" || file.string().starts_with(kEventsFilePrefix);
    RETURN_IF_ERROR(grows ? files.Duplicate(run_folder / file, snapshot / file)
                          : files.Share(run_folder / file, snapshot / file));
    bytes += static_cast<int64_t>(fs::file_size(snapshot / file, error));
  }
  if (!taken.contains(checkpoint / kManifestName) || !Exists(checkpoints[0]))
    return absl::AbortedError("the checkpoint was replaced while it was copied");
  // One from an earlier launch may be damaged, and must not take the place of a good copy.
  if (sent_.empty() && !OpenLatestCheckpoint(snapshot).checkpoint.ok())
    return Failure(checkpoints[0], " is damaged");
  RETURN_IF_ERROR(MakeFolders(snapshot));
  RETURN_IF_ERROR(files.Duplicate(IdPath(run_folder), IdPath(snapshot)));
  return bytes;
}

absl::Status Mirror::Update(const std::string& run_folder, const std::atomic<bool>& cancelled) {
  constexpr int64_t kSlowestBytesPerSecond = 1'000'000;
  if (!Exists(IdPath(run_folder))) {
    was_deleted_ |= !id_.empty();
    RETURN_IF_ERROR(ReplaceFile(IdPath(run_folder), {{id_.empty() ? NewToken() : id_}}));
  }
  const std::string snapshot = run_folder + "/.mirror";
  FileSystem::Real().Remove(snapshot);
  const absl::Cleanup remove_snapshot = [&] { FileSystem::Real().Remove(snapshot); };
  Versions taken;
  ASSIGN_OR_RETURN(const int64_t bytes, TakeSnapshot(run_folder, snapshot, taken));
  ASSIGN_OR_RETURN(id_, ReadFile(IdPath(run_folder), 1024));
  const auto first = std::ranges::find_if(
      taken, [](const auto& entry) { return *entry.first.begin() == "checkpoints"; });
  const std::string latest = first->first.parent_path().filename();
  const std::string unpack = absl::StrCat(
      kSteps, "mkdir -p ", PathWord(folder_), " && cd ", PathWord(folder_),
      " || exit; id=", ShellQuoted(id_), "; new=", ShellQuoted(latest),
      "; is_update=", sent_.empty() ? "" : "yes", R"sh(
  refuse() { cat >/dev/null; echo "$1"; exit 1; }
  [ ! -e logs/.lock ] || refuse "it is a run's own folder"
  if [ -e .run-id ]; then
    [ "$(cat .run-id)" = "$id" ] || refuse "it holds another run"
    [ "$({ steps .; echo "$new"; } | sort -r | head -n 1)" = "$new" ] || refuse "it has a later checkpoint"
  else
    [ -z "$is_update" ] || refuse "it has been emptied"
    [ -z "$(find . -name lost+found -prune -o -name '.incoming-*' -prune -o ! -type d -print)" ] || refuse "it holds other files"
  fi)sh",
      was_deleted_ ? kKeepMetrics : "", kUnpack,
      R"sh(for old in $(steps .. | tail -n +3); do rm -rf "../checkpoints/$old"; done; echo )sh",
      kDone);
  const absl::Status status =
      RunScript(
          Piped(absl::StrCat("cd ", PathWord(snapshot), " && { ", kPack, "; }"), ShellLine(unpack)),
          absl::Minutes(1) + absl::Seconds(bytes / kSlowestBytesPerSecond), cancelled)
          .status();
  was_deleted_ &= !status.ok();
  sent_ = status.ok() ? std::move(taken) : Versions();
  return status;
}

}  // namespace lockstep
