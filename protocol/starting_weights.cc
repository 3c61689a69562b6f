#include "protocol/starting_weights.h"

#include <algorithm>
#include <set>

#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/mxnet_params.h"
#include "base/random.h"
#include "base/text.h"

namespace lockstep {
namespace {

using proto::TensorSpec;

std::string_view LayerOf(std::string_view tensor) {
  return tensor.substr(0, tensor.find_last_of("._"));
}

// DistributedDataParallel and torch.compile put their wrappers' names in front of every tensor's.
void StripWrapperNames(StoredTensors& stored) {
  for (const std::string_view prefix : {"_orig_mod.", "module.", "_orig_mod."}) {
    if (!std::ranges::all_of(stored,
                             [&](const auto& entry) { return entry.first.starts_with(prefix); }))
      continue;
    StoredTensors stripped;
    for (auto& [name, tensor] : stored) stripped[name.substr(prefix.size())] = std::move(tensor);
    stored = std::move(stripped);
  }
}

bool IsFinite(const StoredTensor& tensor) {
  constexpr int64_t kBlockValues = 1 << 20;
  std::vector<float> block;
  for (int64_t first = 0, count = NumValues(tensor.shape); first < count; first += kBlockValues) {
    block.resize(std::min(kBlockValues, count - first));
    tensor.Read(first, block);
    ReleasePages(tensor.bytes);
    if (!AllFinite(block)) return false;
  }
  return true;
}

}  // namespace

void DrawValues(const TensorSpec& tensor, uint64_t seed, int64_t first, std::span<float> values) {
  const Random random = Random(seed).For("weights").For(tensor.name());
  for (size_t i = 0; i < values.size(); ++i) {
    if (tensor.has_uniform_bound()) {
      values[i] = (2 * random.Uniform(first + i) - 1) * tensor.uniform_bound();
    } else if (tensor.has_normal_deviation()) {
      values[i] = random.Normal(first + i) * tensor.normal_deviation();
    } else {
      values[i] = tensor.constant();
    }
  }
}

absl::StatusOr<StoredTensors> ReadWeightsFile(const std::string& path) {
  ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  ASSIGN_OR_RETURN(StoredTensors tensors,
                   InContext(path, IsMxnetParams(file.view()) ? ParseMxnetParams(file)
                                                              : ParseSafetensors(file)));
  for (auto& [name, tensor] : tensors) tensor.is_finite = IsFinite(tensor);
  if (std::filesystem::path(path).filename() != "model.safetensors") return tensors;
  std::error_code error;
  for (const auto& beside : std::filesystem::directory_iterator(
           std::filesystem::canonical(path, error).parent_path(), error)) {
    if (!beside.path().filename().string().starts_with(kLastingFilePrefix)) continue;
    ASSIGN_OR_RETURN(StoredTensors rest, ReadWeightsFile(beside.path()));
    tensors.merge(rest);
  }
  return tensors;
}

absl::StatusOr<std::vector<std::string>> FitWeights(const TensorSpecs& model, bool new_head,
                                                    StoredTensors& stored) {
  if (!stored.contains(model.rbegin()->name())) StripWrapperNames(stored);
  std::set<std::string> unused;
  for (const auto& [name, tensor] : stored) {
    // MXNet stores a scale even for the input's BatchNorm, where it is fixed at 1.
    if (!name.ends_with("num_batches_tracked") && name != "bn_data.weight") unused.insert(name);
  }
  // Frozen tensors come last, wherever their layers are.
  const auto head = std::ranges::find(model.rbegin(), model.rend(), false, &TensorSpec::is_frozen);
  std::vector<std::string> notes;
  for (const TensorSpec& spec : model) {
    if (spec.kind() == TensorSpec::METRIC) continue;
    for (const std::string& alias : spec.aliases()) {
      if (auto tied = stored.extract(alias)) stored.emplace(spec.name(), std::move(tied.mapped()));
      unused.erase(alias);
    }
    const auto found = stored.find(spec.name());
    if (found == stored.end()) {
      const std::string closest =
          ClosestWord(spec.name(), std::vector(unused.begin(), unused.end()));
      return BadInput("the model's tensor ", spec.name(), " is not in the file",
                      closest.empty() ? "" : ", which has " + Quoted(closest));
    }
    unused.erase(spec.name());
    const Shape& shape = found->second.shape;
    if (std::ranges::equal(shape, spec.shape())) {
      const bool is_scripts_buffer = spec.kind() == TensorSpec::STATISTIC && !spec.has_momentum();
      if (!is_scripts_buffer && !found->second.is_finite)
        return BadInput(spec.name(), " holds a value that is not finite");
      continue;
    }
    const bool is_head =
        LayerOf(spec.name()) == LayerOf(head->name()) && !shape.empty() &&
        std::equal(shape.begin() + 1, shape.end(), spec.shape().begin() + 1, spec.shape().end());
    const std::string difference =
        absl::StrCat("expected shape ", ShapeText(spec.shape()), ", found ", ShapeText(shape));
    if (!is_head || !new_head) {
      return BadInput(spec.name(), " does not fit the model: ", difference,
                      is_head ? "; give --num_classes to match it, or to train a new head" : "");
    }
    notes.push_back(absl::StrCat("Left out ", spec.name(), ", a head of another size (", difference,
                                 "); it starts from random values."));
    stored.erase(found);
  }
  if (!unused.empty()) {
    return BadInput("the file has ", Count(std::ssize(unused), "tensor"),
                    " that the model lacks, such as ", Quoted(*unused.begin()));
  }
  return notes;
}

std::vector<float> StartingBlock(const Layout& layout, int block, uint64_t seed,
                                 const StoredTensors& stored, int moments) {
  const int64_t size = layout.BlockValues(block);
  std::vector<float> values(size * (1 + moments));
  for (const Layout::Part& part : layout.PartsOf(block)) {
    const TensorSpec& spec = layout.tensors()[part.tensor];
    if (spec.kind() == TensorSpec::METRIC) continue;
    const auto read = [&](const StoredTensor& tensor, std::span<float> into) {
      tensor.Read(part.in_tensor, into);
      ReleasePages(tensor.bytes);
    };
    const std::span<float> into = std::span(values).subspan(part.in_chunk, part.size);
    if (const auto tensor = stored.find(spec.name()); tensor != stored.end()) {
      read(tensor->second, into);
    } else {
      DrawValues(spec, seed, part.in_tensor, into);
    }
    for (int moment = 1; moment <= moments; ++moment) {
      if (const auto tensor = stored.find(MomentName(spec.name(), moment)); tensor != stored.end())
        read(tensor->second, std::span(values).subspan(moment * size + part.in_chunk, part.size));
    }
  }
  return values;
}

}  // namespace lockstep
