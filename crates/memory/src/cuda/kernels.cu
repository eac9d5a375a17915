// The kernels that copy, take checksums and bump a progress word. `scripts/ptx.py` compiles this to kernels.ptx.
//
// One launch walks a table of bands, which table.rs writes. A warp takes one piece of one cell (a span of a
// buffer), so fragments are never listed and their size hardly matters.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 PIECE_BYTES = 4096;
constexpr u32 LOADS_IN_FLIGHT = 4;

enum End { FROM, TO, NEITHER };

struct Band {
  u64 first_item;     // in this launch
  u64 skipped_items;  // of its first span, which lie before the launch's range
  u64 packed_start;
  u64 bases_at, spans_at;  // in words, from the table's start
  u64 head_stride[2], token_stride[2];
  u64 buffers, heads, row_bytes, token_major;
  u64 pieces;      // per cell, enough for the longest span
  u64 word_bytes;  // divides every address and length
};

struct Span {
  u64 offset[2];
  u32 tokens_before, tokens;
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

// Copies [range_start, range_end) of the packed order. If one end is packed, its byte p is at packed_origin + p.
extern "C" __global__ void __launch_bounds__(1024)
copy_bands(const u64* __restrict__ table, u64 bands_at, u64 band_count, u64 items, u64 range_start, u64 range_end,
           u64 packed_end, u64 packed_origin) {
  const Band* band = reinterpret_cast<const Band*>(table + bands_at);
  const Band* last_band = band + band_count - 1;
  const u64 warps = blockDim.x / WARP;
  for (u64 item = blockIdx.x * warps + threadIdx.x / WARP; item < items; item += gridDim.x * warps) {
    while (band < last_band && band[1].first_item <= item) band++;
    const u64 index = item - band->first_item + band->skipped_items;
    const u64 cell = index / band->pieces, piece = index - cell * band->pieces;
    const u64 span_index = cell / band->buffers, buffer = cell - span_index * band->buffers;
    const Span span = reinterpret_cast<const Span*>(table + band->spans_at)[span_index];

    const u32 heads = band->heads, row_bytes = band->row_bytes, cell_bytes = span.tokens * heads * row_bytes;
    const u64 cell_start =
        band->packed_start + span.tokens_before * band->buffers * heads * row_bytes + buffer * cell_bytes;
    const u64 begin = max(cell_start + piece * PIECE_BYTES, range_start);
    const u64 end = min(cell_start + min((piece + 1) * PIECE_BYTES, u64(cell_bytes)), range_end);
    if (begin >= end) continue;

    Grid grid;
    const bool token_major = band->token_major;
    grid.columns = token_major ? heads : span.tokens;
    grid.run_bytes = row_bytes;
#pragma unroll
    for (u32 side = FROM; side <= TO; side++) {
      const bool packed = side == packed_end;
      const u64 head = band->head_stride[side], token = band->token_stride[side];
      grid.origin[side] = packed ? packed_origin + cell_start : table[band->bases_at + 2 * buffer + side] + span.offset[side];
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

// Brings a table from pinned host memory. It starts 20 µs sooner than a cuMemcpy would, and never queues behind one.
extern "C" __global__ void fetch_table(const u64* host, u64* table, u64 words) {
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
