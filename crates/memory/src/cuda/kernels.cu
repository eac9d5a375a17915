// The kernels that copy, take checksums and bump a progress word. `scripts/ptx.py` compiles this to kernels.ptx.
//
// One launch walks a table of bands, which table.rs writes. A warp takes one portion of one cell (a span of a
// buffer). It finds its span by division and looks up two block ids, so fragments are never listed and their size
// hardly matters.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 PORTION_BYTES = 4096;
constexpr u32 LOADS_IN_FLIGHT = 4;
constexpr u32 INLINE_WORDS = 320;

enum End { FROM, TO, NEITHER };

// How one end pages a band. Each `_at` counts words, from the start of the table or of the resident arena.
struct Paging {
  u64 block_stride, sub_block_stride;
  u64 strides[3];  // along a cell's axes, outermost first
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
  u32 counts[3];      // along a cell's axes; each span has its own count of tokens
  u32 cuts_at, cuts;  // its first spans; the others repeat them, a period further on
  u32 period, tokens_in_period;
  u32 first_token, end_token;  // its first and last span are cut to these
  u32 skipped_tokens;          // in spans before the first token
  u32 buffers;
  u32 token_bytes;  // in one buffer
  u32 unit_bytes;   // of a row, or of each of its parts
  u32 portions;      // per cell, enough for the longest span
  u32 word_bytes;  // divides every address and length
  u32 packed_end, token_axis;
  u32 has_parts;  // if not, the outermost axis has one step
};
static_assert(sizeof(Band) == 60 * sizeof(u32), "table.rs writes 60 words");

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
__device__ __forceinline__ void copy_whole_portion(u64 source, u64 target) {
  constexpr u32 LOADS = PORTION_BYTES / sizeof(uint4) / WARP;
  uint4 held[LOADS];
#pragma unroll
  for (u32 k = 0; k < LOADS; k++) held[k] = __ldcs(reinterpret_cast<const uint4*>(source) + k * WARP + threadIdx.x % WARP);
#pragma unroll
  for (u32 k = 0; k < LOADS; k++) __stcs(reinterpret_cast<uint4*>(target) + k * WARP + threadIdx.x % WARP, held[k]);
}

template <class Word>
__device__ __forceinline__ void copy_portion(const Grid& grid, u32 begin, u32 end) {
  if (grid.columns == 1) copy_words<Word, true>(grid, begin, end);
  else copy_words<Word, false>(grid, begin, end);
}

// A cell whose rows are in parts, as equal runs along three axes.
struct Box {
  u64 origin[2], strides[2][3];
  u32 counts[3], run_bytes;
};

template <class Value>
__device__ __forceinline__ void exchange(Value& a, Value& b) {
  const Value held = a;
  a = b, b = held;
}

// Makes one run of the innermost axis, if its steps are adjacent at both ends.
__device__ __forceinline__ void join_runs(Box& box) {
  const bool is_adjacent = box.strides[FROM][2] == box.run_bytes && box.strides[TO][2] == box.run_bytes;
  if (!is_adjacent && box.counts[2] > 1) return;
  box.run_bytes *= box.counts[2];
  box.counts[2] = box.counts[1], box.counts[1] = box.counts[0], box.counts[0] = 1;
#pragma unroll
  for (u32 side = FROM; side <= TO; side++) {
    u64* strides = box.strides[side];
    strides[2] = strides[1], strides[1] = strides[0], strides[0] = 0;
  }
}

template <class Word>
__device__ __forceinline__ void copy_box(const Box& box, u32 begin, u32 end) {
  const u32 run_words = box.run_bytes / sizeof(Word), last = end / sizeof(Word);
#pragma unroll 1
  for (u32 first = begin / sizeof(Word) + threadIdx.x % WARP; first < last; first += WARP * LOADS_IN_FLIGHT) {
    Word held[LOADS_IN_FLIGHT];
    u64 targets[LOADS_IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < LOADS_IN_FLIGHT; k++) {
      const u32 word = min(first + k * WARP, last - 1), run = word / run_words;
      const u32 line = run / box.counts[2], outer = line / box.counts[1];
      const auto address = [&](End end) {
        return box.origin[end] + outer * box.strides[end][0] + (line - outer * box.counts[1]) * box.strides[end][1] +
               (run - line * box.counts[2]) * box.strides[end][2] + (word - run * run_words) * sizeof(Word);
      };
      held[k] = __ldg(reinterpret_cast<const Word*>(address(FROM)));
      targets[k] = address(TO);
    }
#pragma unroll
    for (u32 k = 0; k < LOADS_IN_FLIGHT; k++)
      if (first + k * WARP < last) __stcs(reinterpret_cast<Word*>(targets[k]), held[k]);
  }
}

// A transposition: each thread collects the elements of 16-byte words of the target, one word for each element of a `Load`.
// Neighbouring threads step along the middle axis, where the source is densest. So this copies other bytes than those from
// `begin` to `end` of the packed order, and every portion of the cell must take this path.
template <class Element, class Load>
__device__ __forceinline__ void transpose_box(const Box& box, u32 begin, u32 end) {
  constexpr u32 ELEMENTS = sizeof(uint4) / sizeof(Element), WORDS = sizeof(Load) / sizeof(Element);
  constexpr u32 STEP_BYTES = WORDS * sizeof(uint4), BITS = 8 * sizeof(Element);
  const u32 line_words = box.counts[2] / ELEMENTS, middles = box.counts[1] / WORDS;
  // Two words side by side fill a sector of the GPU's memory.
  const u32 paired = line_words % 2 == 0, groups = line_words >> paired;
#pragma unroll 1
  for (u32 number = begin / STEP_BYTES + threadIdx.x % WARP; number < end / STEP_BYTES; number += WARP) {
    const u32 pair = number >> paired, column = pair / middles, middle = (pair - column * middles) * WORDS;
    const u32 outer = column / groups, word = (column - outer * groups << paired) + (number & paired);
    const auto address = [&](End end) {
      return box.origin[end] + outer * box.strides[end][0] + middle * box.strides[end][1] +
             word * ELEMENTS * box.strides[end][2];
    };
    const u64 source = address(FROM), target = address(TO);
    Load held[ELEMENTS];
#pragma unroll
    for (u32 k = 0; k < ELEMENTS; k++) held[k] = __ldg(reinterpret_cast<const Load*>(source + k * box.strides[FROM][2]));
#pragma unroll
    for (u32 w = 0; w < WORDS; w++) {
      u32 parts[4] = {};
#pragma unroll
      for (u32 k = 0; k < ELEMENTS; k++) parts[k * BITS / 32] |= u32(Element(held[k] >> w * BITS)) << k * BITS % 32;
      __stcs(reinterpret_cast<uint4*>(target + w * box.strides[TO][1]), uint4{parts[0], parts[1], parts[2], parts[3]});
    }
  }
}

// Loads several elements at once, if they are adjacent and aligned in the source.
template <class Element, class Wide>
__device__ __forceinline__ void transpose_widely(const Box& box, u32 begin, u32 end) {
  const u64 bits = box.origin[FROM] | box.strides[FROM][0] | box.strides[FROM][2] | box.counts[1] * sizeof(Element);
  if (box.strides[FROM][1] == sizeof(Element) && bits % sizeof(Wide) == 0) transpose_box<Element, Wide>(box, begin, end);
  else transpose_box<Element, Element>(box, begin, end);
}

// It is a call of its own, so that the usual path keeps its registers.
__device__ __noinline__ void copy_parts(const Band* band, u64 source, u64 target, u32 tokens, u32 begin, u32 end,
                                        bool is_whole_cell) {
  Box box{{source, target}};
  box.run_bytes = band->unit_bytes;
  u64 packed_stride = band->unit_bytes;
#pragma unroll
  for (int axis = 2; axis >= 0; axis--) {
    box.counts[axis] = axis == band->token_axis ? tokens : band->counts[axis];
#pragma unroll
    for (u32 side = FROM; side <= TO; side++)
      box.strides[side][axis] = side == band->packed_end ? packed_stride : band->paging[side].strides[axis];
    packed_stride *= box.counts[axis];
  }
#pragma unroll
  for (u32 axis = 0; axis < 3; axis++) join_runs(box);

  // The lowest bit in each of these says how wide a word may be.
  const auto outer_bits = [&](End end) { return box.origin[end] | box.strides[end][0] | box.strides[end][1]; };
  const u64 source_bits = outer_bits(FROM) | box.strides[FROM][2];
  const u32 bits = source_bits | outer_bits(TO) | box.strides[TO][2] | box.run_bytes | begin | end;
  const u32 element = box.run_bytes;
  const bool fills_words = box.strides[TO][2] == element && (outer_bits(TO) | box.counts[2] * element) % 16 == 0;
  if (is_whole_cell && fills_words && (element == 1 || element == 2 || element == 4) && source_bits % element == 0) {
    if (box.counts[0] > 1 && box.strides[FROM][0] < box.strides[FROM][1]) {
      exchange(box.counts[0], box.counts[1]);
      exchange(box.strides[FROM][0], box.strides[FROM][1]);
      exchange(box.strides[TO][0], box.strides[TO][1]);
    }
    if (element == 4) transpose_widely<u32, u64>(box, begin, end);
    else if (element == 2) transpose_widely<unsigned short, u64>(box, begin, end);
    else transpose_widely<unsigned char, u32>(box, begin, end);
  } else if (bits % 16 == 0) copy_box<uint4>(box, begin, end);
  else if (bits % 4 == 0) copy_box<u32>(box, begin, end);
  else if (bits % 2 == 0) copy_box<unsigned short>(box, begin, end);
  else copy_box<unsigned char>(box, begin, end);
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
__device__ __forceinline__ u64 find_token(const u32* table, const u32* resident, const Paging& paging, u32 token_axis,
                                          u32 token) {
  const u32 ordinal = token / paging.block_tokens;
  const u32 position = token - ordinal * paging.block_tokens;
  const u32 sub_block = position < paging.sub_block_tokens ? 0 : position / paging.sub_block_tokens;
  const u32 at = paging.ids_at + ordinal - paging.first_ordinal;
  const u32 block = paging.has_resident_ids ? __ldg(resident + at) : table[at];
  return block * paging.block_stride + sub_block * paging.sub_block_stride +
         (position - sub_block * paging.sub_block_tokens) * paging.strides[token_axis];
}

__device__ __forceinline__ void copy_table(const u32* table, const TableShape& shape, const Launch& launch) {
  if (launch.is_open && !*launch.is_open) return;
  const u64 warps = blockDim.x / WARP;
  for (u64 item = blockIdx.x * warps + threadIdx.x / WARP; item < shape.items; item += gridDim.x * warps) {
    const Band* band = find_band(reinterpret_cast<const Band*>(table + shape.headers_at), shape.bands, item);
    const u64 index = item - band->first_item + band->skipped_items;
    const u64 cell = index / band->portions, portion = index - cell * band->portions;
    const u64 span_number = cell / band->buffers, buffer = cell - span_number * band->buffers;
    const Span span = find_span(table, band, span_number);

    const u32 row_bytes = band->unit_bytes, cell_bytes = span.tokens * band->token_bytes;
    const u64 cell_start = u64(span.tokens_before) * band->buffers * band->token_bytes + buffer * cell_bytes;
    const u64 begin = max(cell_start + portion * PORTION_BYTES, band->range_start);
    const u64 end = min(cell_start + min((portion + 1) * PORTION_BYTES, u64(cell_bytes)), band->range_end);
    if (begin >= end) continue;

    Grid grid;
    const u32 token_axis = band->token_axis;
    grid.columns = token_axis == 2 ? span.tokens : band->counts[2];
    grid.run_bytes = row_bytes;
#pragma unroll
    for (u32 side = FROM; side <= TO; side++) {
      const bool packed = side == band->packed_end;
      const Paging& paging = band->paging[side];
      const u64* base = reinterpret_cast<const u64*>(launch.resident + paging.bases_at) + buffer;
      grid.origin[side] = packed ? band->packed_origin + cell_start
                                 : __ldg(base) + find_token(table, launch.resident, paging, token_axis, span.start);
      grid.row_stride[side] = packed ? grid.columns * row_bytes : paging.strides[1];
      grid.column_stride[side] = packed ? row_bytes : paging.strides[2];
    }
    const u32 from = begin - cell_start, to = end - cell_start;
    if (band->has_parts) {
      const bool is_whole_cell = band->range_start <= cell_start && cell_start + cell_bytes <= band->range_end;
      copy_parts(band, grid.origin[FROM], grid.origin[TO], span.tokens, from, to, is_whole_cell);
      continue;
    }
    if (grid.column_stride[FROM] == row_bytes && grid.column_stride[TO] == row_bytes) {
      grid.run_bytes *= grid.columns;
      grid.columns = 1;
    }

    const u32 row = from / grid.run_bytes, within = from - row * grid.run_bytes;
    if (band->word_bytes == 16 && grid.columns == 1 && to - from == PORTION_BYTES && within + PORTION_BYTES <= grid.run_bytes) {
      copy_whole_portion(grid.origin[FROM] + row * grid.row_stride[FROM] + within,
                       grid.origin[TO] + row * grid.row_stride[TO] + within);
      continue;
    }
    switch (band->word_bytes) {
      case 16: copy_portion<uint4>(grid, from, to); break;
      case 8: copy_portion<uint2>(grid, from, to); break;
      case 4: copy_portion<u32>(grid, from, to); break;
      case 2: copy_portion<unsigned short>(grid, from, to); break;
      default: copy_portion<unsigned char>(grid, from, to);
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
extern "C" __global__ void sum_cells(const u64* __restrict__ table, u32* sums, u64 buffers, u64 row_bytes,
                                     u64 token_axis, u64 outers, u64 middles, u64 inners, u64 outer_stride,
                                     u64 middle_stride, u64 inner_stride) {
  __shared__ u64 origin, tokens, total;
  if (threadIdx.x == 0) {
    const u64* span = table + buffers + 2 * (blockIdx.x / buffers);
    origin = table[blockIdx.x % buffers] + span[0];
    tokens = span[1];
    total = 0;
  }
  __syncthreads();
  const u32 row_words = (row_bytes + 7) / 8, words = row_words * outers * middles * inners * tokens;
  const u32 middle = token_axis == 1 ? tokens : middles, inner = token_axis == 2 ? tokens : inners;
  u64 sum = 0;
  for (u32 number = threadIdx.x; number < words; number += blockDim.x) {
    const u32 row = number / row_words, within = number % row_words * 8;
    const u64 address = origin + row / inner / middle * outer_stride + row / inner % middle * middle_stride +
                        row % inner * inner_stride + within;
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
