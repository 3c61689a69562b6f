#pragma once

#include <google/protobuf/message_lite.h>

#include <deque>
#include <list>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "checkpoint/checkpoint.h"
#include "protocol/layout.h"

namespace lockstep {

class Roster;
struct Member;

// Turns the scheduler's state into bytes, and back. Only the same build may read what one has
// written. A class lists its fields once, for both ways:
//
//   void Serialize(Snapshot& snapshot) { snapshot(plan_, state_); }
//
// tools/check_snapshots.py refuses a field that is not listed.
class Snapshot {
 public:
  Snapshot() = default;  // To write.
  // To read. `bytes` must outlive it.
  explicit Snapshot(std::string_view bytes) : unread_(bytes) {}

  bool is_reading() const { return unread_.has_value(); }
  bool is_at_end() const { return unread_->empty(); }
  bool has_failed() const { return has_failed_; }  // The bytes were not those of these fields.
  // What has been written. Long strings are not copied, so the fields must not have changed.
  std::vector<std::string_view> parts() const;
  // Pointers to members are stored as places in `roster`, which must come before them.
  void set_roster(const Roster& roster) { roster_ = &roster; }

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (Take(fields), ...);
  }
  // For tensors, which a successor asks for again. What is read has the size, and no content.
  void SizeOnly(Bytes& bytes);
  // For a class that needs arguments to be made. They are used only in reading.
  template <typename T, typename... Arguments>
  void Optional(std::optional<T>& field, Arguments&&... arguments) {
    bool has_value = field.has_value();
    Take(has_value);
    if (has_value) {
      Take(field ? *field : field.emplace(std::forward<Arguments>(arguments)...));
    } else {
      field.reset();
    }
  }

 private:
  template <typename T>
  void Take(T& field) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, absl::Time> ||
                  std::is_same_v<T, absl::Duration>) {
      TakeRaw(&field, sizeof field);
    } else if constexpr (std::is_base_of_v<google::protobuf::MessageLite, T>) {
      TakeMessage(field);
    } else if constexpr (std::ranges::range<T>) {
      TakeElements(field);
    } else if constexpr (!std::is_empty_v<T>) {
      field.Serialize(*this);
    }
  }
  template <typename Container>
  void TakeElements(Container& elements) {
    const size_t count = TakeCount(elements.size());
    if constexpr (requires { typename Container::key_type; }) {
      // A key cannot be changed in its place.
      Container done;
      for (size_t i = 0; i < count; ++i) done.insert(TakeNode(elements));
      elements.swap(done);
    } else {
      if constexpr (requires { elements.resize(count); }) elements.resize(count);
      for (auto& element : elements) Take(element);
    }
  }
  template <typename Container>
  auto TakeNode(Container& elements) {
    if (is_reading()) elements = {typename Container::value_type()};
    auto node = elements.extract(elements.begin());
    if constexpr (requires { node.mapped(); }) {
      (*this)(node.key(), node.mapped());
    } else {
      Take(node.value());
    }
    return node;
  }
  template <typename First, typename Second>
  void Take(std::pair<First, Second>& pair) {
    (*this)(pair.first, pair.second);
  }
  template <typename T>
  void Take(std::optional<T>& field) {
    Optional(field, T());
  }
  template <typename... Kinds>
  void Take(std::variant<Kinds...>& field) {
    size_t index = field.index();
    Take(index);
    size_t kind = 0;
    if (is_reading()) ((kind++ == index ? void(field = Kinds()) : void()), ...);
    std::visit([&](auto& value) { Take(value); }, field);
  }

  void Take(std::string& text);
  void Take(Bytes& bytes);
  void Take(absl::Status& status);
  void Take(const Member*& member);
  void Take(Layout& layout);
  // Tensors lose the bytes that a file has. Archive maps it again when they are needed.
  void Take(StoredTensor& tensor);
  void Take(Checkpoint& checkpoint);
  void Take(std::shared_ptr<const Checkpoint>& checkpoint);
  void Take(FoundCheckpoint& found);

  void TakeRaw(void* field, size_t size);
  size_t TakeCount(size_t count);
  std::string_view TakeView(std::string_view bytes);
  void TakeMessage(google::protobuf::MessageLite& message);

  std::optional<std::string_view> unread_;
  bool has_failed_ = false;
  const Roster* roster_ = nullptr;
  // Each has bytes of its own, and then some that it points to.
  std::deque<std::pair<std::string, std::string_view>> parts_{1};
  std::list<std::optional<Checkpoint>> copies_;  // That parts may point into.
};

}  // namespace lockstep
