// The kernels that compress and expand chunks of bf16 values. `scripts/ptx.py` compiles this to compression.ptx.
//
// The format is that of `disagg_core::wire::compression`. A warp takes one group. Each of its lanes takes eight
// adjacent values from each quarter of the group, so that every load and store of the warp is contiguous.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 GROUP_BYTES = 2048;
constexpr u32 CODES_AT = 1024;
constexpr u32 LARGEST_AT = 1536;
constexpr u32 ESCAPES_AT = LARGEST_AT + 1;
constexpr u32 MAX_ESCAPES = 31;
constexpr u32 COMPRESSED_GROUP_BYTES = ESCAPES_AT + MAX_ESCAPES;
constexpr u32 ESCAPE = 15;
constexpr u32 QUARTERS = 4;
constexpr u32 LANE_VALUES = 8;
constexpr u32 MAX_CHUNKS = 32;

struct Chunk {
  u8* plain;  // both are aligned to 16 bytes
  u8* compressed;
  u8* is_refused;  // set to 1 if a group has too many escapes
  u32 len;         // of the plain form
  u32 end_item;    // in this launch. An item is a group, or the bytes that follow the last whole one.
};

struct Chunks {
  Chunk chunks[MAX_CHUNKS];
  u64 items;
};

// Where a lane's escapes stand among those of its group.
struct Places {
  u32 first[QUARTERS];
  u32 in_group;
};

__device__ __forceinline__ u32 lane() { return threadIdx.x % WARP; }

__device__ __forceinline__ u32 byte_of(u64 bytes, u32 index) { return bytes >> 8 * index & 0xFF; }

__device__ __forceinline__ u32 largest_in_warp(u32 value) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) value = max(value, __shfl_sync(~0u, value, lane() ^ step));
  return value;
}

// `counts` has 16 bits for each quarter, so one sum over the lanes serves all four.
__device__ __forceinline__ Places place_escapes(u64 counts) {
  u64 up_to_lane = counts;
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    const u64 earlier = __shfl_sync(~0u, up_to_lane, (lane() - step) % WARP);
    if (lane() >= step) up_to_lane += earlier;
  }
  const u64 in_quarters = __shfl_sync(~0u, up_to_lane, WARP - 1);
  const u64 before_lane = up_to_lane - counts;
  Places places{};
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
    places.first[quarter] = places.in_group + (before_lane >> 16 * quarter & 0xFFFF);
    places.in_group += in_quarters >> 16 * quarter & 0xFFFF;
  }
  return places;
}

__device__ __forceinline__ bool compress_group(const u8* plain, u8* compressed) {
  u64* const words = reinterpret_cast<u64*>(compressed);
  uint4 loaded[QUARTERS];
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++)
    loaded[quarter] = __ldcs(reinterpret_cast<const uint4*>(plain) + quarter * WARP + lane());

  u64 exponents[QUARTERS] = {};
  u32 largest = 0;
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
    const u32 pairs[] = {loaded[quarter].x, loaded[quarter].y, loaded[quarter].z, loaded[quarter].w};
    u64 signs_and_mantissas = 0;
#pragma unroll
    for (u32 k = 0; k < LANE_VALUES; k++) {
      const u32 value = pairs[k / 2] >> k % 2 * 16;
      const u32 exponent = value >> 7 & 0xFF;
      largest = max(largest, exponent);
      exponents[quarter] |= u64(exponent) << 8 * k;
      signs_and_mantissas |= u64(value >> 8 & 0x80 | value & 0x7F) << 8 * k;
    }
    __stcs(words + quarter * WARP + lane(), signs_and_mantissas);
  }
  largest = largest_in_warp(largest);

  u64 codes[2] = {};
  u64 counts = 0;
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
    u32 count = 0;
#pragma unroll
    for (u32 k = 0; k < LANE_VALUES; k++) {
      const u32 code = min(largest - byte_of(exponents[quarter], k), ESCAPE);
      codes[quarter % 2] |= u64(code) << 8 * k + quarter / 2 * 4;
      count += code == ESCAPE;
    }
    counts |= u64(count) << 16 * quarter;
  }
#pragma unroll
  for (u32 half = 0; half < 2; half++) __stcs(words + CODES_AT / sizeof(u64) + half * WARP + lane(), codes[half]);

  Places places = place_escapes(counts);
  if (places.in_group > MAX_ESCAPES) return false;
  // Each byte has one writer: an escape's own lane, or else the lane of the byte's number.
  if (lane() == 0) compressed[LARGEST_AT] = largest;
  if (lane() > places.in_group) compressed[LARGEST_AT + lane()] = 0;
  if (counts == 0) return true;
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
#pragma unroll 1
    for (u32 k = 0; k < LANE_VALUES; k++) {
      const u32 exponent = byte_of(exponents[quarter], k);
      if (largest - exponent >= ESCAPE) compressed[ESCAPES_AT + places.first[quarter]++] = exponent;
    }
  }
  return true;
}

// A peer has made these bytes, so they may be anything. A group that is refused is still written in full.
__device__ __forceinline__ bool expand_group(const u8* compressed, u8* plain) {
  const u64* const words = reinterpret_cast<const u64*>(compressed);
  u64 signs_and_mantissas[QUARTERS];
  u64 codes[2];
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) signs_and_mantissas[quarter] = __ldcs(words + quarter * WARP + lane());
#pragma unroll
  for (u32 half = 0; half < 2; half++) codes[half] = __ldcs(words + CODES_AT / sizeof(u64) + half * WARP + lane());
  const u32 largest = compressed[LARGEST_AT];
  const auto code_of = [&](u32 quarter, u32 k) { return byte_of(codes[quarter % 2], k) >> quarter / 2 * 4 & 0xF; };

  u64 counts = 0;
#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
    u32 count = 0;
#pragma unroll
    for (u32 k = 0; k < LANE_VALUES; k++) count += code_of(quarter, k) == ESCAPE;
    counts |= u64(count) << 16 * quarter;
  }
  Places places = place_escapes(counts);

#pragma unroll
  for (u32 quarter = 0; quarter < QUARTERS; quarter++) {
    u32 pairs[LANE_VALUES / 2] = {};
#pragma unroll
    for (u32 k = 0; k < LANE_VALUES; k++) {
      const u32 code = code_of(quarter, k);
      u32 exponent = largest - code & 0xFF;
      if (code == ESCAPE) exponent = compressed[ESCAPES_AT + min(places.first[quarter]++, MAX_ESCAPES - 1)];
      const u32 kept = byte_of(signs_and_mantissas[quarter], k);
      pairs[k / 2] |= ((kept & 0x80) << 8 | exponent << 7 | kept & 0x7F) << k % 2 * 16;
    }
    __stcs(reinterpret_cast<uint4*>(plain) + quarter * WARP + lane(), uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  }
  return places.in_group <= MAX_ESCAPES;
}

template <bool COMPRESSES>
__device__ __forceinline__ void convert_chunks(const Chunks& launch) {
  const u32 warps = blockDim.x / WARP;
  u32 index = 0;
  for (u32 item = blockIdx.x * warps + threadIdx.x / WARP; item < launch.items; item += gridDim.x * warps) {
    while (item >= launch.chunks[index].end_item) index++;
    const Chunk chunk = launch.chunks[index];
    const u32 group = item - (index == 0 ? 0 : launch.chunks[index - 1].end_item);
    u8* const plain = chunk.plain + group * GROUP_BYTES;
    u8* const compressed = chunk.compressed + group * COMPRESSED_GROUP_BYTES;
    const u32 rest = chunk.len - group * GROUP_BYTES;
    if (rest < GROUP_BYTES) {
#pragma unroll 1
      for (u32 at = lane(); at < rest; at += WARP) {
        if (COMPRESSES) compressed[at] = plain[at];
        else plain[at] = compressed[at];
      }
      continue;
    }
    const bool fits = COMPRESSES ? compress_group(plain, compressed) : expand_group(compressed, plain);
    if (!fits && lane() == 0) *chunk.is_refused = 1;
  }
}

extern "C" __global__ void __launch_bounds__(1024) compress_chunks(const __grid_constant__ Chunks launch) {
  convert_chunks<true>(launch);
}

extern "C" __global__ void __launch_bounds__(1024) expand_chunks(const __grid_constant__ Chunks launch) {
  convert_chunks<false>(launch);
}
