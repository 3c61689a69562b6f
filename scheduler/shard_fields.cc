#include "scheduler/shard_fields.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "base/shape.h"
#include "base/text.h"
#include "job/job.h"

namespace lockstep {
namespace {

using proto::Field;

// For `data` the names are a table's columns, with the label's last.
bool HasColumns(const Field& field) { return field.name() == "data"; }

std::string Text(const Field& field) {
  constexpr size_t kLongest = 300;
  return absl::StrCat(field.name(), " ", ShapeText(field.shape()),
                      field.classes().empty() ? " without names" : " named ",
                      absl::StrJoin(field.classes(), "/").substr(0, kLongest));
}

bool HaveOtherLabels(const Field& a, const Field& b) {
  return HasColumns(a) && !a.classes().empty() && !b.classes().empty() &&
         *a.classes().rbegin() != *b.classes().rbegin();
}

bool CanJoin(const Field& a, const Field& b) {
  if (a.name() != b.name() || !std::ranges::equal(a.shape(), b.shape()) ||
      a.classes().empty() != b.classes().empty() || a.mean_size() != b.mean_size() ||
      b.mean_size() != b.deviation_size() || a.class_samples_size() != b.class_samples_size())
    return false;
  if (!HasColumns(a) || a.classes().empty()) return true;
  return !HaveOtherLabels(a, b) && std::multiset(a.classes().begin(), a.classes().end()) ==
                                       std::multiset(b.classes().begin(), b.classes().end());
}

// The place in `all` of each of the first `count` values of `part`. Those without a name keep
// theirs.
std::vector<int> PlacesIn(const Field& all, const Field& part, int count) {
  std::map<std::string_view, int> by_name;
  for (int i = 0; i < all.classes_size(); ++i) by_name.emplace(all.classes(i), i);
  std::vector<int> places;
  for (int i = 0; i < count; ++i)
    places.push_back(count > 1 && i < part.classes_size() ? by_name.at(part.classes(i)) : i);
  return places;
}

void AddMeasures(const Field& part, Field& all) {
  const std::vector<int> classes = PlacesIn(all, part, part.class_samples_size());
  for (int i = 0; i < part.class_samples_size(); ++i) {
    // A worker names a class that the model has no output for.
    if (classes[i] < all.class_samples_size())
      (*all.mutable_class_samples())[classes[i]] += part.class_samples(i);
  }
  if (part.measured() <= 0) return;
  all.set_measured(all.measured() + part.measured());
  const double share = static_cast<double>(part.measured()) / static_cast<double>(all.measured());
  const std::vector<int> features = PlacesIn(all, part, part.mean_size());
  for (int i = 0; i < part.mean_size(); ++i) {
    const int place = std::min(features[i], all.mean_size() - 1);
    const double step = part.mean(i) - all.mean(place);
    all.set_mean(place, all.mean(place) + share * step);
    all.set_deviation(place, std::sqrt((1 - share) * std::pow(all.deviation(place), 2) +
                                       share * std::pow(part.deviation(i), 2) +
                                       share * (1 - share) * step * step));
  }
}

Field Join(const std::vector<const Field*>& parts) {
  Field all = *parts[0];
  std::set<std::string> classes;
  bool are_alike = true;
  for (const Field* part : parts) {
    classes.insert(part->classes().begin(), part->classes().end());
    are_alike = are_alike && std::ranges::equal(part->classes(), all.classes());
  }
  if (!are_alike && !HasColumns(all)) all.mutable_classes()->Assign(classes.begin(), classes.end());
  all.clear_measured();
  std::ranges::fill(*all.mutable_class_samples(), 0);
  for (const Field* part : parts) AddMeasures(*part, all);
  // A constant is only shifted.
  for (int i = 0; i < all.deviation_size(); ++i) {
    if (all.deviation(i) <= 1e-12 * std::abs(all.mean(i))) all.set_deviation(i, 1);
  }
  return all;
}

}  // namespace

absl::StatusOr<std::vector<Field>> JoinFields(const proto::Job& job,
                                              std::span<const proto::Shard> shards) {
  const proto::Shard* first = nullptr;
  std::vector<std::vector<const Field*>> parts;
  for (const proto::Shard& shard : shards.first(IsSharded(job.data_train()) ? shards.size() : 1)) {
    if (shard.fields().empty()) continue;
    if (first == nullptr) parts.resize((first = &shard)->fields_size());
    const auto [one, other] = std::ranges::mismatch(first->fields(), shard.fields(), CanJoin);
    if (one != first->fields().end() || other != shard.fields().end())
      return BadInput("the shards differ: ", ShardPath(job.data_train(), first->number()), " has ",
                      one == first->fields().end() ? "no further array" : Text(*one), " and ",
                      ShardPath(job.data_train(), shard.number()), " has ",
                      other == shard.fields().end() ? "no further array" : Text(*other),
                      HaveOtherLabels(first->fields(0), shard.fields(0))
                          ? "; name the label with --label_column"
                          : "");
    for (int i = 0; i < shard.fields_size(); ++i) parts[i].push_back(&shard.fields(i));
  }
  std::vector<Field> fields;
  std::ranges::transform(parts, std::back_inserter(fields), Join);
  return fields;
}

}  // namespace lockstep
