#include "client/key_client.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "client/row_list.h"
#include "protocol/shared_values.h"

namespace lockstep {
namespace {

using Request = KeyQueue::Request;

std::string TheKey(std::string_view name) { return "the key " + Quoted(name); }

absl::Status CheckCount(const KeyLayout& layout, size_t count) {
  if (std::cmp_equal(count, layout.values())) return absl::OkStatus();
  return BadInput(TheKey(layout.spec().name()), " has the shape ", ShapeText(layout.spec().shape()),
                  ", but the array has ", Count(static_cast<int64_t>(count), "value"));
}

// The piece without its padding.
Range ValuesOf(const KeyLayout& layout, int piece) {
  return {layout.PieceRange(piece).begin, std::min(layout.PieceRange(piece).end, layout.values())};
}

// Whether one transfer writes where another reads or writes.
bool Interfere(std::span<const KeyClient::Transfer> transfers) {
  std::vector<std::tuple<uintptr_t, size_t, bool>> arrays;  // Address, bytes, whether written.
  arrays.reserve(2 * transfers.size());
  const auto add = [&](std::span<const float> array, bool is_written) {
    if (!array.empty())
      arrays.emplace_back(reinterpret_cast<uintptr_t>(array.data()), array.size_bytes(),
                          is_written);
  };
  for (const KeyClient::Transfer& transfer : transfers) {
    if (transfer.push.data() != transfer.out.data()) add(transfer.push, false);
  }
  for (const KeyClient::Transfer& transfer : transfers) add(transfer.out, true);
  std::ranges::stable_sort(arrays);
  uintptr_t used_until = 0;
  uintptr_t written_until = 0;
  for (const auto& [address, bytes, is_written] : arrays) {
    if (address < (is_written ? used_until : written_until)) return true;
    used_until = std::max(used_until, address + bytes);
    if (is_written) written_until = std::max(written_until, address + bytes);
  }
  return false;
}

proto::TensorSpec DenseSpec(const std::string& name, const Shape& shape) {
  proto::TensorSpec spec;
  spec.set_name(name);
  spec.set_kind(proto::TensorSpec::WEIGHT);
  spec.mutable_shape()->Assign(shape.begin(), shape.end());
  return spec;
}

// In the arena.
size_t RoomFor(const KeyLayout& layout) { return layout.is_table() ? 0 : layout.padded_values(); }

}  // namespace

KeyClient::KeyClient(std::unique_ptr<Connections> connections, proto::Setup setup, Segment arena)
    : connections_(std::move(connections)),
      setup_(std::move(setup)),
      arena_(std::move(arena)),
      queue_(*connections_),
      free_arena_(arena_.floats()),
      compressor_(setup_.job()) {}

absl::StatusOr<std::unique_ptr<KeyClient>> KeyClient::Join(std::unique_ptr<Connections> connections,
                                                           const std::string& type) {
  RETURN_IF_ERROR(connections->AwaitWelcome());
  const std::string& wanted = type.empty() ? connections->welcome().job().kv_store() : type;
  proto::Control message;
  proto::Ready& ready = *message.mutable_ready();
  ready.set_kind(proto::Ready::KEYS);
  ready.mutable_job()->add_given("kv_store");
  ready.mutable_job()->set_kv_store(wanted == "dist_async" ? "dist_async" : "dist_sync");
  connections->meter().SetActivity(proto::Heartbeat::IDLE);
  connections->Tell(message);
  ASSIGN_OR_RETURN(message, connections->NextInstruction());
  const proto::Setup& setup = message.setup();
  ASSIGN_OR_RETURN(Segment arena, Segment::MakeUpTo(kKeyArenaBytes, SharesMemory(setup.job())));
  RETURN_IF_ERROR(connections->Connect(setup, arena));
  connections->meter().SetActivity(proto::Heartbeat::COMPUTE);
  return std::unique_ptr<KeyClient>(new KeyClient(std::move(connections), setup, std::move(arena)));
}

absl::StatusOr<KeyLayout> KeyClient::LayoutOfNew(const proto::TensorSpec& spec) const {
  constexpr size_t kLongestName = 1000;
  if (spec.name().empty() || spec.name().size() > kLongestName)
    return BadInput("a key's name must have from 1 to ", kLongestName, " bytes");
  if (keys_.contains(spec.name()))
    return BadInput(TheKey(spec.name()), " has been initialised already");
  ASSIGN_OR_RETURN(KeyLayout layout, KeyLayout::Make(spec, setup_.servers_size()));
  if (RoomFor(layout) > free_arena_.size())
    return BadInput("a worker's keys may have ",
                    BytesText(static_cast<int64_t>(arena_.bytes().size())), " in all; make ",
                    Quoted(spec.name()), " a table with init_rows");
  return layout;
}

absl::StatusOr<KeyClient::Key*> KeyClient::Declare(const proto::TensorSpec& spec, uint64_t seed) {
  ASSIGN_OR_RETURN(const KeyLayout layout, LayoutOfNew(spec));
  const size_t room = RoomFor(layout);
  proto::KeyMessage message;
  *message.mutable_declare()->mutable_tensor() = spec;
  message.mutable_declare()->set_seed(seed);
  const int number = declarations_++;
  RETURN_IF_ERROR(queue_.AskAll(message, TheKey(spec.name())).status());
  Key& key =
      keys_.try_emplace(spec.name(), layout, number, TheKey(spec.name()), free_arena_.first(room))
          .first->second;
  keys_by_name_[key.layout.spec().name()] = &key;
  free_arena_ = free_arena_.subspan(room);
  key.residuals.resize(layout.num_pieces());
  key.pieces.resize(layout.num_pieces());
  return &key;
}

absl::StatusOr<KeyClient::Key*> KeyClient::Find(std::string_view name, bool is_table) {
  const auto entry = keys_by_name_.find(name);
  if (entry == keys_by_name_.end()) return BadInput(TheKey(name), " has not been initialised");
  if (entry->second->layout.is_table() == is_table) return entry->second;
  return BadInput(TheKey(name), is_table ? " is no table; make one with init_rows"
                                         : " is a table, and needs row ids");
}

KeyQueue::Part KeyClient::PartOf(const Key& key, int piece, Request::Action action) const {
  KeyQueue::Part part = {key.layout.ServerOf(piece)};
  part.request.set_action(action);
  part.request.set_key(key.number);
  part.request.set_piece(piece);
  if (action == Request::PUSH) part.optimizer = optimizer_;
  if (key.layout.is_table()) return part;
  part.value_bytes = key.layout.PieceRange(piece).size() * sizeof(float);
  // Where the values are costs nothing to say, and saves the next pull its message.
  if (!connections_->MemoryOf(part.server).empty()) {
    part.request.set_shared(true);
    part.request.set_wants_values(true);
  }
  return part;
}

void KeyClient::AttachValues(Key& key, int piece, bool may_compress, KeyQueue::Part& part) const {
  const size_t offset =
      (&key.buffer[key.layout.PieceRange(piece).begin] - arena_.floats().data()) * sizeof(float);
  const Bytes values = arena_.bytes().Part(offset, part.value_bytes);
  if (may_compress && compressor_.is_on()) {
    part.payload = compressor_.Encode(values.floats(), 0, key.residuals[piece],
                                      *part.request.mutable_encoding());
  } else if (part.request.shared()) {
    part.request.set_shared_offset(offset);
  } else {
    part.payload = values;
  }
}

absl::Status KeyClient::CheckInit(const std::string& name, const Shape& shape) const {
  return LayoutOfNew(DenseSpec(name, shape)).status();
}

absl::Status KeyClient::Init(const std::string& name, const Shape& shape,
                             std::span<const float> values) {
  ASSIGN_OR_RETURN(Key * key, Declare(DenseSpec(name, shape), 0));
  const bool gives = rank() == 0;
  if (gives) std::ranges::copy(values, key->buffer.begin());
  key->last_push = queue_.Begin(absl::StrCat("worker 0 to initialise ", TheKey(name)), 0);
  for (int piece = 0; piece < key->layout.num_pieces(); ++piece) {
    KeyQueue::Part part = PartOf(*key, piece, gives ? Request::SET : Request::AWAIT_SET);
    part.request.set_init(true);
    if (gives) AttachValues(*key, piece, /*may_compress=*/false, part);
    queue_.Add(key->last_push, std::move(part));
  }
  queue_.End(key->last_push);
  return queue_.Await(key->last_push);
}

absl::Status KeyClient::InitRows(const std::string& name, int64_t rows, int64_t width,
                                 float deviation, uint64_t seed) {
  if (!(deviation >= 0 && std::isfinite(deviation)))
    return BadInput("a table's standard deviation must be 0 or more, not ", deviation);
  proto::TensorSpec spec;
  spec.set_name(name);
  spec.set_kind(proto::TensorSpec::TABLE);
  spec.add_shape(rows);
  spec.add_shape(width);
  if (deviation > 0) spec.set_normal_deviation(deviation);
  return Declare(spec, seed).status();
}

absl::Status KeyClient::SetOptimizer(const proto::Optimizer& optimizer) {
  const auto is_within = [](double value, double limit) { return value >= 0 && value < limit; };
  if (!is_within(optimizer.lr(), 1e30) || !is_within(optimizer.weight_decay(), 1e30) ||
      !is_within(optimizer.clip_gradient(), 1e30) || !is_within(optimizer.momentum(), 1e30) ||
      !is_within(optimizer.beta1(), 1) || !is_within(optimizer.beta2(), 1) ||
      !(optimizer.epsilon() > 0) || !std::isfinite(optimizer.rescale_grad()))
    return BadInput(
        "an optimizer's settings must be finite and not negative, its betas below 1, and its "
        "epsilon above 0");
  optimizer_ = std::make_shared<const proto::Optimizer>(optimizer);
  return absl::OkStatus();
}

absl::Status KeyClient::SetRate(double rate) {
  if (!optimizer_) return BadInput("set an optimizer before its rate");
  proto::Optimizer optimizer = *optimizer_;
  optimizer.set_lr(rate);
  return SetOptimizer(optimizer);
}

absl::Status KeyClient::SetCompression(const std::string& type, double threshold) {
  const std::optional<proto::Encoding::Type> encoding = EncodingNamed(type);
  if (!encoding)
    return BadInput("the compression must be none, fp16, bf16 or 2bit, not ", Quoted(type));
  if (!(threshold > 0 && threshold < 1e30))
    return BadInput("the compression's threshold must be above 0, not ", threshold);
  compressor_ = {*encoding, threshold};
  return absl::OkStatus();
}

absl::Status KeyClient::CheckPushable() const {
  if (optimizer_ || setup_.job().kv_store() != "dist_async") return absl::OkStatus();
  return BadInput(
      "dist_async applies each push as it comes, so it needs an optimizer; set one first");
}

absl::StatusOr<std::span<float>> KeyClient::Buffer(const std::string& name) {
  ASSIGN_OR_RETURN(Key * key, Find(name, /*is_table=*/false));
  if (!queue_.IsDone(key->last_push)) RETURN_IF_ERROR(queue_.Await(key->last_push));
  return key->buffer.first(key->layout.values());
}

absl::Status KeyClient::Start(std::span<const Transfer> transfers, int priority, Handle& handle) {
  std::vector<Key*> keys;
  for (const Transfer& transfer : transfers) {
    ASSIGN_OR_RETURN(keys.emplace_back(), Find(transfer.name, /*is_table=*/false));
    const KeyLayout& layout = keys.back()->layout;
    if (transfer.out.data() != nullptr) RETURN_IF_ERROR(CheckCount(layout, transfer.out.size()));
    if (transfer.push.data() == nullptr) continue;
    RETURN_IF_ERROR(CheckCount(layout, transfer.push.size()));
    RETURN_IF_ERROR(CheckPushable());
  }
  handle = queue_.Begin("", priority);
  absl::Status status;
  const bool takes_turns = transfers.size() > 1 && Interfere(transfers);
  for (size_t i = 0; status.ok() && i < keys.size(); ++i) {
    const absl::StatusOr<Handle> one = StartOne(*keys[i], transfers[i], priority, handle);
    status = one.ok() && takes_turns ? queue_.Await(*one) : one.status();
  }
  queue_.End(handle);
  status.Update(queue_.Pump());
  return status;
}

absl::StatusOr<KeyClient::Handle> KeyClient::StartOne(Key& key, const Transfer& transfer,
                                                      int priority, Handle list) {
  const bool pushes = transfer.push.data() != nullptr;
  if (pushes && !queue_.IsDone(key.last_push)) RETURN_IF_ERROR(queue_.Await(key.last_push));
  const Handle handle = queue_.Begin(key.what, priority, list);
  if (pushes) key.last_push = handle;
  for (int piece = 0; piece < key.layout.num_pieces(); ++piece) {
    const Range range = ValuesOf(key.layout, piece);
    KeyQueue::Part part = PartOf(key, piece, pushes ? Request::PUSH : Request::PULL);
    const bool copies = pushes && transfer.push.data() != key.buffer.data();
    if (copies) std::copy_n(&transfer.push[range.begin], range.size(), &key.buffer[range.begin]);
    if (pushes) AttachValues(key, piece, /*may_compress=*/true, part);
    if (transfer.pulls) {
      part.request.set_wants_values(true);
      part.take = [&in_place = key.pieces[piece], range, out = transfer.out](
                      const Request& /*answer*/, const Bytes& values) {
        if (std::ssize(values.floats()) < range.size()) return false;
        in_place = out.empty() ? values.Part(0, range.size() * sizeof(float)) : Bytes();
        if (!out.empty()) std::copy_n(values.floats().data(), range.size(), &out[range.begin]);
        return true;
      };
    }
    queue_.Add(handle, std::move(part));
    // So that the servers work on one piece while the next is copied.
    if (copies) RETURN_IF_ERROR(queue_.PumpIfDue());
  }
  queue_.End(handle);
  return handle;
}

absl::StatusOr<KeyClient::Key*> KeyClient::FindRows(const std::string& name,
                                                    std::span<const int64_t> ids, size_t values) {
  ASSIGN_OR_RETURN(Key * key, Find(name, /*is_table=*/true));
  const auto& shape = key->layout.spec().shape();
  RETURN_IF_ERROR(CheckRowIds(key->layout.spec(), ids));
  if (values != ids.size() * shape[1])
    return BadInput(Count(std::ssize(ids), "row"), " of the table ", Quoted(name), " have ",
                    ids.size() * shape[1], " values, but the array has ", values);
  return key;
}

absl::StatusOr<KeyClient::Handle> KeyClient::PushRows(const std::string& name,
                                                      std::span<const int64_t> ids,
                                                      std::span<const float> gradients,
                                                      int priority) {
  ASSIGN_OR_RETURN(Key * key, FindRows(name, ids, gradients.size()));
  RETURN_IF_ERROR(CheckPushable());
  if (!queue_.IsDone(key->last_push)) RETURN_IF_ERROR(queue_.Await(key->last_push));
  const RowList list(ids, key->layout.spec().shape(1), setup_.servers_size());
  const std::vector<Bytes> payloads = list.Sum(gradients);
  key->last_push = queue_.Begin(key->what, priority);
  for (size_t i = 0; i < payloads.size(); ++i) {
    const RowList::Message& message = list.messages()[i];
    KeyQueue::Part part = PartOf(*key, message.server, Request::PUSH);
    part.request.mutable_rows()->Assign(list.IdsOf(message).begin(), list.IdsOf(message).end());
    part.request.set_more(i + 1 < payloads.size() &&
                          list.messages()[i + 1].server == message.server);
    part.payload = payloads[i];
    queue_.Add(key->last_push, std::move(part));
  }
  queue_.End(key->last_push);
  RETURN_IF_ERROR(queue_.Pump());
  return key->last_push;
}

absl::StatusOr<KeyClient::Handle> KeyClient::PullRows(const std::string& name,
                                                      std::span<const int64_t> ids,
                                                      std::span<float> out, int priority) {
  ASSIGN_OR_RETURN(Key * key, FindRows(name, ids, out.size()));
  const auto list =
      std::make_shared<const RowList>(ids, key->layout.spec().shape(1), setup_.servers_size());
  const Handle handle = queue_.Begin(key->what, priority);
  for (const RowList::Message& message : list->messages()) {
    if (message.rows.empty()) continue;
    KeyQueue::Part part = PartOf(*key, message.server, Request::PULL);
    part.request.mutable_rows()->Assign(list->IdsOf(message).begin(), list->IdsOf(message).end());
    part.request.set_wants_values(true);
    part.take = [list, message, out](const Request& /*answer*/, const Bytes& values) {
      return list->Spread(message, values, out);
    };
    queue_.Add(handle, std::move(part));
  }
  queue_.End(handle);
  RETURN_IF_ERROR(queue_.Pump());
  return handle;
}

absl::StatusOr<Bytes> KeyClient::ReadPiece(const Key& key, int piece, std::span<const int64_t> rows,
                                           int array, State& state) {
  // The answer may come after an interrupted wait has returned.
  const auto result = std::make_shared<std::pair<State, Bytes>>();
  KeyQueue::Part part = PartOf(key, piece, Request::PULL);
  part.request.mutable_rows()->Assign(rows.begin(), rows.end());
  part.request.set_wants_values(true);
  part.request.set_array(array);
  part.take = [result](const Request& answer, const Bytes& values) {
    *result = {{answer.updates(), answer.moments()}, values};
    return true;
  };
  RETURN_IF_ERROR(Run(key, std::move(part)));
  state = result->first;
  return result->second;
}

absl::Status KeyClient::WritePiece(const Key& key, int piece, std::span<const int64_t> rows,
                                   int array, int64_t updates, const Bytes& values) {
  KeyQueue::Part part = PartOf(key, piece, Request::SET);
  part.request.mutable_rows()->Assign(rows.begin(), rows.end());
  part.request.set_wants_values(false);
  part.request.set_array(array);
  part.request.set_updates(updates);
  part.payload = values;
  return Run(key, std::move(part));
}

absl::Status KeyClient::Run(const Key& key, KeyQueue::Part part) {
  const Handle handle = queue_.Begin(key.what, 0);
  queue_.Add(handle, std::move(part));
  queue_.End(handle);
  return queue_.Await(handle);
}

absl::StatusOr<int> KeyClient::Barrier() {
  proto::KeyMessage message;
  message.set_barrier(0);
  ASSIGN_OR_RETURN(message, queue_.AskAll(message, "the barrier"));
  return message.barrier();
}

absl::Status KeyClient::Leave() {
  proto::KeyMessage message;
  message.set_leave(true);
  RETURN_IF_ERROR(queue_.AskAll(message, "the servers").status());
  return connections_->Leave();
}

}  // namespace lockstep
