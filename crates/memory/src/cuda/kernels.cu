// The kernels that copy, take checksums and bump a progress word. `scripts/ptx.py` compiles this to kernels.ptx.
//
// One launch walks a table of bands, which table.rs writes. A warp takes one piece of one cell (a span of a
// buffer). It finds its span by division and looks up two block ids, so fragments are never listed and their size
// hardly matters.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 PIECE_BYTES = 4096;
constexpr u32 LOADS_IN_FLIGHT = 4;
constexpr u32 INLINE_WORDS = 320;

enum End { FROM, TO, NEITHER };

// How one end pages a band. Each `_at` counts words, from the start of the table or of the resident arena.
struct Paging {
  u64 block_stride, head_stride, token_stride, sub_block_stride;
  u32 block_tokens, sub_block_tokens;
  u32 bases_at;  // resident
  u32 first_ordinal, ids_at, has_resident_ids;
};

struct alignas(16) Band {
  u64 first_item;              // in this launch
  u64 skipped_items;           // of its first span, which lie before the range
  u64 range_start, range_end;  // the part of the band's packed bytes that is copied
  u64 packed_origin;           // where the packed end, if there is one, has the band's first byte
  Paging paging[2];
  u32 cuts_at, cuts;  // its first spans; the others repeat them, a period further on
  u32 period, tokens_in_period;
  u32 first_token, end_token;  // its first and last span are cut to these
  u32 skipped_tokens;          // in spans before the first token
  u32 buffers, heads, row_bytes;
  u32 pieces;      // per cell, enough for the longest span
  u32 word_bytes;  // divides every address and length
  u32 packed_end, token_major;
};
static_assert(sizeof(Band) == 52 * sizeof(u32), "table.rs writes 52 words");

struct Cut {
  u32 start, end, tokens_before;
};

struct TableShape {
  u64 items;
  u32 headers_at, bands;
};

struct alignas(16) InlineTable {
  u32 words[INLINE_WORDS];
};

// What a launch has besides its table.
struct Launch {
  const u32* resident;
  const u32* is_open;    // the verdict of `pass_gate`, or null
  u32* finished_blocks;  // 0 before the launch, and again after it
  volatile u64* ended;   // in host memory; null if the launch does not say that it has ended
  u64 number;
};

// Tokens that lie in one block at both ends.
struct Span {
  u32 start, tokens;
  u32 tokens_before;  // in the band's earlier spans
};

// A cell as rows and columns of equal runs.
struct Grid {
  u64 origin[2], row_stride[2], column_stride[2];
  u32 columns, run_bytes;
};

template <class Word, bool ONE_COLUMN>
__device__ __forceinline__ void copy_words(const Grid& grid, u32 begin, u32 end) {
  const u32 run_words = grid.run_bytes / sizeof(Word), last = end / sizeof(Word);
#pragma unroll 1
  for (u32 first = begin / sizeof(Word) + threadIdx.x % WARP; first < last; first += WARP * LOADS_IN_FLIGHT) {
    // Working an address out twice is cheaper than the registers that would hold it.
    const auto address = [&](End end, u32 word) {
      const u32 run = word / run_words, within = (word - run * run_words) * sizeof(Word);
      const u32 row = ONE_COLUMN ? run : run / grid.columns, column = ONE_COLUMN ? 0 : run - row * grid.columns;
      return reinterpret_cast<Word*>(grid.origin[end] + row * grid.row_stride[end] + column * grid.column_stride[end] + within);
    };
    Word held[LOADS_IN_FLIGHT];
#pragma unroll
    // Each byte passes once, so it should not push the model's data out of the cache.
    for (u32 k = 0; k < LOADS_IN_FLIGHT; k++) held[k] = __ldcs(address(FROM, min(first + k * WARP, last - 1)));
#pragma unroll
    for (u32 k = 0; k < LOADS_IN_FLIGHT; k++)
      if (first + k * WARP < last) __stcs(address(TO, first + k * WARP), held[k]);
  }
}

// The usual case needs no arithmetic, and leaves registers for all of its loads to be in flight.
__device__ __forceinline__ void copy_whole_piece(u64 source, u64 target) {
  constexpr u32 LOADS = PIECE_BYTES / sizeof(uint4) / WARP;
  uint4 held[LOADS];
#pragma unroll
  for (u32 k = 0; k < LOADS; k++) held[k] = __ldcs(reinterpret_cast<const uint4*>(source) + k * WARP + threadIdx.x % WARP);
#pragma unroll
  for (u32 k = 0; k < LOADS; k++) __stcs(reinterpret_cast<uint4*>(target) + k * WARP + threadIdx.x % WARP, held[k]);
}

template <class Word>
__device__ __forceinline__ void copy_piece(const Grid& grid, u32 begin, u32 end) {
  if (grid.columns == 1) copy_words<Word, true>(grid, begin, end);
  else copy_words<Word, false>(grid, begin, end);
}

// The last band that starts at or before `item`.
__device__ __forceinline__ const Band* find_band(const Band* first, u32 count, u64 item) {
  while (count > 1) {
    const u32 half = count / 2;
    if (first[half].first_item <= item) first += half, count -= half;
    else count = half;
  }
  return first;
}

__device__ __forceinline__ Span find_span(const u32* table, const Band* band, u32 number) {
  const u32 periods = band->cuts == 1 ? number : number / band->cuts;
  const Cut cut = reinterpret_cast<const Cut*>(table + band->cuts_at)[number - periods * band->cuts];
  const u32 whole_start = cut.start + periods * band->period;
  const u32 start = max(whole_start, band->first_token);
  const u32 end = min(cut.end + periods * band->period, band->end_token);
  const u32 before = cut.tokens_before + periods * band->tokens_in_period + (start - whole_start);
  return Span{start, end - start, before - band->skipped_tokens};
}

// How far a token lies from a buffer's base.
__device__ __forceinline__ u64 find_token(const u32* table, const u32* resident, const Paging& paging, u32 token) {
  const u32 ordinal = token / paging.block_tokens;
  const u32 position = token - ordinal * paging.block_tokens;
  const u32 sub_block = position < paging.sub_block_tokens ? 0 : position / paging.sub_block_tokens;
  const u32 at = paging.ids_at + ordinal - paging.first_ordinal;
  const u32 block = paging.has_resident_ids ? __ldg(resident + at) : table[at];
  return block * paging.block_stride + sub_block * paging.sub_block_stride +
         (position - sub_block * paging.sub_block_tokens) * paging.token_stride;
}

__device__ __forceinline__ void copy_table(const u32* table, const TableShape& shape, const Launch& launch) {
  if (launch.is_open && !*launch.is_open) return;
  const u64 warps = blockDim.x / WARP;
  for (u64 item = blockIdx.x * warps + threadIdx.x / WARP; item < shape.items; item += gridDim.x * warps) {
    const Band* band = find_band(reinterpret_cast<const Band*>(table + shape.headers_at), shape.bands, item);
    const u64 index = item - band->first_item + band->skipped_items;
    const u64 cell = index / band->pieces, piece = index - cell * band->pieces;
    const u64 span_number = cell / band->buffers, buffer = cell - span_number * band->buffers;
    const Span span = find_span(table, band, span_number);

    const u32 heads = band->heads, row_bytes = band->row_bytes, cell_bytes = span.tokens * heads * row_bytes;
    const u64 cell_start = u64(span.tokens_before) * band->buffers * heads * row_bytes + buffer * cell_bytes;
    const u64 begin = max(cell_start + piece * PIECE_BYTES, band->range_start);
    const u64 end = min(cell_start + min((piece + 1) * PIECE_BYTES, u64(cell_bytes)), band->range_end);
    if (begin >= end) continue;

    Grid grid;
    const bool token_major = band->token_major;
    grid.columns = token_major ? heads : span.tokens;
    grid.run_bytes = row_bytes;
#pragma unroll
    for (u32 side = FROM; side <= TO; side++) {
      const bool packed = side == band->packed_end;
      const Paging& paging = band->paging[side];
      const u64 head = paging.head_stride, token = paging.token_stride;
      const u64* base = reinterpret_cast<const u64*>(launch.resident + paging.bases_at) + buffer;
      grid.origin[side] = packed ? band->packed_origin + cell_start
                                 : __ldg(base) + find_token(table, launch.resident, paging, span.start);
      grid.row_stride[side] = packed ? grid.columns * row_bytes : token_major ? token : head;
      grid.column_stride[side] = packed ? row_bytes : token_major ? head : token;
    }
    if (grid.column_stride[FROM] == row_bytes && grid.column_stride[TO] == row_bytes) {
      grid.run_bytes *= grid.columns;
      grid.columns = 1;
    }

    const u32 from = begin - cell_start, to = end - cell_start;
    const u32 row = from / grid.run_bytes, within = from - row * grid.run_bytes;
    if (band->word_bytes == 16 && grid.columns == 1 && to - from == PIECE_BYTES && within + PIECE_BYTES <= grid.run_bytes) {
      copy_whole_piece(grid.origin[FROM] + row * grid.row_stride[FROM] + within,
                       grid.origin[TO] + row * grid.row_stride[TO] + within);
      continue;
    }
    switch (band->word_bytes) {
      case 16: copy_piece<uint4>(grid, from, to); break;
      case 8: copy_piece<uint2>(grid, from, to); break;
      case 4: copy_piece<u32>(grid, from, to); break;
      case 2: copy_piece<unsigned short>(grid, from, to); break;
      default: copy_piece<unsigned char>(grid, from, to);
    }
  }
}

// The last block to get here tells the host that every block's stores are done.
__device__ __forceinline__ void announce(const Launch& launch) {
  if (!launch.ended) return;
  __syncthreads();
  if (threadIdx.x != blockDim.x - 1) return;
  __threadfence();
  if (atomicInc(launch.finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence_system();
  *launch.ended = launch.number;
}

extern "C" __global__ void __launch_bounds__(1024)
copy_bands(TableShape shape, Launch launch, const u32* __restrict__ table) {
  copy_table(table, shape, launch);
  announce(launch);
}

// A short table comes with the arguments, which spares a launch of `fetch_table`. This is a kernel of its own since
// NVRTC 11.8 miscompiles a choice between a pointer and the address of an argument.
extern "C" __global__ void __launch_bounds__(1024)
copy_few_bands(TableShape shape, Launch launch, const __grid_constant__ InlineTable table) {
  copy_table(table.words, shape, launch);
  announce(launch);
}

// Decides whether an armed copy runs. gate.rs has the host's half.
extern "C" __global__ void pass_gate(volatile u64* reached, volatile u64* called_off, u64 launch, u32* is_open) {
  *reached = launch;
  __threadfence_system();
  *is_open = *called_off < launch;
}

// Fills the resident arena from pinned host memory. It starts 20 µs sooner than a cuMemcpy would, and never queues behind one.
extern "C" __global__ void fetch_table(const u32* host, u32* table, u64 words) {
  const u64 word = blockIdx.x * blockDim.x + threadIdx.x;
  if (word < words) table[word] = __ldcv(host + word);
}

// A block sums one cell of one band, as `planner::checksum` does. The table has each buffer's base, and then each
// span's offset and tokens.
extern "C" __global__ void sum_cells(const u64* __restrict__ table, u32* sums, u64 buffers, u64 heads, u64 row_bytes,
                                     u64 head_stride, u64 token_stride, u64 token_major) {
  __shared__ u64 origin, tokens, total;
  if (threadIdx.x == 0) {
    const u64* span = table + buffers + 2 * (blockIdx.x / buffers);
    origin = table[blockIdx.x % buffers] + span[0];
    tokens = span[1];
    total = 0;
  }
  __syncthreads();
  const u32 row_words = (row_bytes + 7) / 8, words = row_words * heads * tokens, columns = token_major ? heads : tokens;
  const u64 outer = token_major ? token_stride : head_stride, inner = token_major ? head_stride : token_stride;
  u64 sum = 0;
  for (u32 number = threadIdx.x; number < words; number += blockDim.x) {
    const u32 row = number / row_words, within = number % row_words * 8;
    const u64 address = origin + row / columns * outer + row % columns * inner + within;
    u64 word = 0;
    if (address % 8 == 0 && within + 8 <= row_bytes) word = __ldcs(reinterpret_cast<const u64*>(address));
    else
      for (u32 byte = 0; byte < 8 && within + byte < row_bytes; byte++)
        word |= u64(__ldcs(reinterpret_cast<const unsigned char*>(address + byte))) << 8 * byte;
    word += (number + 1) * 0x9e3779b97f4a7c15ULL;
    word = (word ^ word >> 32) * 0xbf58476d1ce4e5b9ULL;
    sum += (word ^ word >> 29) * 0x94d049bb133111ebULL;
  }
  for (u32 step = WARP / 2; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % WARP == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) sums[blockIdx.x] = total ^ total >> 32;
}

// The word is in host memory, where not every bus has atomics; it has one writer, so none is needed.
extern "C" __global__ void bump(volatile u64* word) {
  __threadfence_system();
  *word = *word + 1;
}

// Stands in for a layer's compute in tests and benchmarks.
extern "C" __global__ void keep_busy(u64 nanoseconds) {
  u64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}
