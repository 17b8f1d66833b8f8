// The blocks of a cooperative launch leave data in global memory, and count who has done so.
//
// A team has two mailboxes, used in alternate turns. Each holds what is common to all blocks, and
// then each block's own part. A block that has counted the whole team in a turn knows that all have
// emptied the mailbox of the turn before.

// All threads start to copy `Bytes` to shared memory.
template <int Bytes> RF_INLINE void start_copies(char* target, const char* source) {
#pragma unroll
  for (int first = 0; first < Bytes; first += 16 * THREADS) {
    const int offset = first + 16 * threadIdx.x;
    if (first + 16 * THREADS <= Bytes || offset < Bytes)
      start_copy(target + offset, source + offset);
  }
}

struct Link {
  static constexpr int COPIES = 1;  // How often what is common to all blocks must be sent.

  RF_INLINE void open(Workspace start) {
    workspace = start;
    __syncthreads();
  }

  RF_INLINE void close() {}

  // The team's own global memory, which starts with the mailboxes.
  RF_INLINE char* memory() const { return workspace.mailboxes + team() * i64(MAILBOX_BYTES); }

  // The way to a byte of an inbox.
  struct Route {
    u32 offset;
  };

  static RF_INLINE Route to_all(int, int offset) { return {u32(offset)}; }
  static RF_INLINE Route to_block(int block, int offset) {
    return {u32(block * OWN_BYTES + offset)};
  }

  template <int Count>
  RF_INLINE void send(Turn turn, Route route, int further, Words<Count> words) {
    *(Words<Count>*)(mailbox(turn) + route.offset + further) = words;
  }

  // Ends this block's sending.
  RF_INLINE void post(Turn, int) {
    __syncthreads();
    if (threadIdx.x == 0) increment_releasing(counter());
  }

  template <int CommonBytes, int OwnBytes> RF_INLINE const char* collect(Turn turn) {
    if (threadIdx.x == THREADS - 1) {
      const u32 everyone = (turn + 1) * BLOCKS;
      while (!(i32(load_acquiring(counter()) - everyone) >= 0)) {
      }  // The count may wrap.
    }
    __syncthreads();
    char* inbox = shared_memory() + INBOXES_AT;
    if constexpr (CommonBytes + OwnBytes > 0) {
      start_copies<CommonBytes>(inbox, mailbox(turn));
      start_copies<OwnBytes>(inbox + COMMON_BYTES,
                             mailbox(turn) + COMMON_BYTES + own_block() * OWN_BYTES);
      finish_copies();
      __syncthreads();
    }
    return inbox;
  }

 private:
  Workspace workspace;

  static RF_INLINE int team() { return own_team() * WAYS + own_way(); }
  RF_INLINE u32* counter() const { return (u32*)(workspace.counters + team() * COUNTER_BYTES); }
  RF_INLINE char* mailbox(Turn turn) const {
    return memory() + turn % 2 * (COMMON_BYTES + BLOCKS * OWN_BYTES);
  }
};
