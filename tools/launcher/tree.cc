#include "tools/launcher/tree.h"

#include "absl/strings/str_split.h"
#include "net/secret.h"

namespace lockstep {

absl::StatusOr<Tree> Tree::Own() {
  constexpr std::string_view kManifest = "share/lockstep/manifest";
  constexpr size_t kHashColumns = 66;  // sha256sum's hash and two spaces.
  Tree tree = {.root = InstalledTree(), .files = {std::string(kManifest)}};
  const absl::StatusOr<std::string> manifest = ReadFile(tree.root / kManifest, 1 << 20);
  if (!manifest.ok())
    return Failure(manifest.status().message(),
                   "; run the programs that `tools/dev build` or `tools/dev install` lays out");
  tree.id = Digest(*manifest).substr(0, 16);
  for (const std::string_view line : absl::StrSplit(*manifest, '\n')) {
    if (line.size() > kHashColumns) tree.files.emplace_back(line.substr(kHashColumns));
  }
  return tree;
}

}  // namespace lockstep
