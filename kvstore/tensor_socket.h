// What both ends of a tensor connection share.

#pragma once

#include "kvstore/layout.h"
#include "net/socket.h"
#include "proto/job.pb.h"

namespace lockstep {

inline SocketOptions TensorSocketOptions(const proto::Job& job) {
  constexpr int64_t kEncryptionBytes = 1024;
  return {.encrypt = job.encrypt(),
          .max_frame_bytes = Layout::kMaxChunkValues * int64_t{sizeof(float)} + kEncryptionBytes,
          // Credit bounds the bytes. This must only be above the messages of one step.
          .queue_messages = 1 << 20,
          .dead_link_timeout = absl::Seconds(job.node_timeout())};
}

// An asynchronous server writes weights while workers read them, so it sends copies.
inline bool SharesMemory(const proto::Job& job) {
  return job.transport() != proto::Job::tcp && job.kv_store() != "dist_async";
}

// The chunk that a peer says is at `offset` of its memory. Empty or short if that cannot be.
inline Bytes SharedChunk(const Bytes& memory, uint64_t offset, size_t bytes) {
  return offset <= memory.size() && offset % sizeof(float) == 0 ? memory.Part(offset, bytes)
                                                                : Bytes();
}

}  // namespace lockstep
